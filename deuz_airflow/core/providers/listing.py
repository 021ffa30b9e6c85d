"""A page of a provider's batches, in which one that can't be read costs only itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from deuz_airflow.core.providers.codec import UNREADABLE, decode, dig, plain, unix_seconds
from deuz_airflow.core.types.batches import BatchStatus

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_ENTRIES = msgspec.json.Decoder(list[msgspec.Raw])
_CURSOR = msgspec.json.Decoder(str | None)


class OddBatch(NamedTuple):
    """What can still be told of a listed batch in an unknown form."""

    id: str | None
    created_at: float | None
    shows_label: bool
    """Its metadata has the usual form, so a token that is not in `content` is not its label."""
    content: bytes
    fault: str

    def has(self, token: str) -> bool:
        return token.encode() in self.content

    def sketch(self) -> BatchStatus:
        """As a batch of which nothing is known yet, so that its status is asked for."""
        return BatchStatus(id=self.id or "?", state="pending", provider_state="", created_at=self.created_at)


class Listing(NamedTuple):
    batches: list[BatchStatus]
    odd: list[OddBatch]
    cursor: str | None
    """Of the next page."""


def read_entries(
    entries: list[msgspec.Raw], read: Callable[[bytes], BatchStatus]
) -> tuple[list[BatchStatus], list[OddBatch], str | None]:
    """The readable batches, the others, and the last id of all."""
    batches: list[BatchStatus] = []
    odd: list[OddBatch] = []
    last_id = None
    for content in map(bytes, entries):
        try:
            batches.append(read(content))
            last_id = batches[-1].id
        except UNREADABLE as error:
            odd.append(_odd_batch(content, str(error)))
            last_id = odd[-1].id or last_id
    return batches, odd, last_id


def read_page(content: bytes, list_key: str, cursor_key: str, read: Callable[[bytes], BatchStatus]) -> Listing:
    """For a host that may leave an empty list out, so that any other JSON object, such as an error, looks like one."""
    page = decode(_FIELDS, content)
    entries = decode(_ENTRIES, bytes(page.pop(list_key, b"[]")))
    cursor = decode(_CURSOR, bytes(page.pop(cursor_key, b"null")))
    if not entries and (others := [key for key, value in page.items() if plain(bytes(value)) != []]):
        raise msgspec.ValidationError(f"it has `{others[0]}` and no `{list_key}`")
    batches, odd, _ = read_entries(entries, read)
    return Listing(batches, odd, cursor or None)


def _odd_batch(content: bytes, fault: str) -> OddBatch:
    entry: Any = plain(content)
    batch_id = dig(entry, "id") or dig(entry, "name") or dig(entry, "jobArn")
    created_at = unix_seconds(dig(entry, "created_at") or dig(entry, "metadata", "createTime"))
    shows_label = isinstance(entry, dict) and isinstance(entry.get("metadata"), dict | None)
    return OddBatch(batch_id if isinstance(batch_id, str) else None, created_at, shows_label, content, fault)
