"""One batch's lines in a temporary file, in the provider's framing, so that memory holds a chunk at most."""

import tempfile
from collections.abc import Sequence

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.base import Payload
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.core.providers.registry import BATCH_APIS


class Spool:
    def __init__(self, model: str, *, embeds: bool = False) -> None:
        ref = parse_model(model, embeds)
        self._host = ref.host
        self._framing = BATCH_APIS[ref.host.batch_api].framing(ref)
        self._file = tempfile.TemporaryFile(prefix="deuz-")  # noqa: SIM115 - see `close`
        self._file.write(self._framing.opening)
        self.count = 0
        self.size = len(self._framing.opening) + len(self._framing.closing)
        """Bytes on the wire. Each further line adds its length and at most 1."""

    def close(self) -> None:
        self._file.close()

    def add(self, lines: Sequence[bytes]) -> None:
        """Append lines, or refuse them all if the host would."""
        if not lines:
            return
        lead = [b""] if self.count else []
        data = b",".join([*lead, *lines]) if self._framing.opening else b"\n".join([*lines, b""])
        host = self._host
        for amount, limit, what, mend in (
            (max(map(len, lines)), host.max_request_bytes, "bytes in a request", "Shorten the longest request"),
            (self.count + len(lines), host.max_requests, "requests in a batch", "Split the batch"),
            (self.size + len(data), host.max_bytes, "bytes in a batch", "Split the batch"),
        ):
            if amount > limit:
                raise BatchError(f"{host.title} takes at most {limit:,} {what}, and this makes {amount:,}. {mend}.")
        self._file.seek(0, 2)
        self._file.write(data)
        self.count += len(lines)
        self.size += len(data)

    def payload(self) -> Payload:
        self._file.flush()
        return Payload(self._file, self.size, self._framing.closing)
