"""The request hash, by which an answer is found again. It is stored data: a change makes every user pay again.

It covers what the user gave, never a wire body, so it survives upgrades.
"""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from deuz_airflow.core.types.requests import Embedding, RequestSettings
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.state.keys import KEY_BYTES, canonical

_NO_HASH = bytes(32)
_NOT_HASHED = {"max_output_tokens", "prompt_caching"}


def hashed_settings(options: StoredOptions, schema_identity: str | None) -> dict[str, Any]:
    """What all of a run's requests have in common. Defaults are left out, so a new setting changes no hash.

    But changing a hashed setting's default changes the hashes of those who give either value.
    """
    names = {*RequestSettings.model_fields, "embed", *Embedding._fields} - _NOT_HASHED
    settings = options.model_dump(include=names, exclude_defaults=True)
    return {"model": options.model, **settings, **({"output_schema": schema_identity} if schema_identity else {})}


def hash_requests(settings: dict[str, Any], contents: Sequence[bytes | None], instructions: Any) -> bytes:
    """Hash packed contents. `instructions` is one value for all, or a list; equal text hashes alike either way."""
    common = sha256(canonical(settings)).digest()

    def lead(text: str | None) -> bytes:
        return sha256(common + (text or "").encode()).digest()

    leads = map(lead, instructions) if isinstance(instructions, list) else [lead(instructions)] * len(contents)
    digests = [
        _NO_HASH if content is None else sha256(first + content).digest()
        for first, content in zip(leads, contents, strict=True)
    ]
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 32)[:, :KEY_BYTES].tobytes()
