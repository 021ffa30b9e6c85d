"""Arrow files in the state folder, written and read a chunk at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from deuz_airflow.table.folder import StateFolder

CHUNK_BYTES = 16 << 20
_WRITING = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)


@contextmanager
def write_chunks(folder: StateFolder, name: str, schema: pa.Schema) -> Iterator[pa.ipc.RecordBatchFileWriter]:
    with folder.write(name) as file, pa.ipc.new_file(file, schema, options=_WRITING) as writer:
        yield writer


@contextmanager
def open_chunks(
    folder: StateFolder, name: str, fields: Iterable[int] | None = None
) -> Iterator[pa.ipc.RecordBatchFileReader]:
    options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(fields) if fields else None)
    with folder.open(name) as file:
        try:
            reader = pa.ipc.open_file(file, options=options)
        except pa.ArrowInvalid as error:
            raise FileNotFoundError(f"{name} is damaged: {error}") from error
        yield reader


def read_chunks(folder: StateFolder, name: str, fields: Iterable[int] | None = None) -> Iterator[pa.RecordBatch]:
    with open_chunks(folder, name, fields) as reader:
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number)


def merged(batches: Iterable[pa.RecordBatch], size: int = CHUNK_BYTES) -> Iterator[pa.RecordBatch]:
    """Join small batches into ones of about `size` bytes."""
    waiting: list[pa.RecordBatch] = []
    total = 0
    for batch in batches:
        if batch.num_rows:
            waiting.append(batch)
            total += batch.nbytes
        if total >= size:
            joined, waiting, total = _join(waiting), [], 0
            yield joined
    if waiting:
        yield _join(waiting)


def _join(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
