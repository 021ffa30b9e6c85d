"""Synthetic tables and schemas. Rows are distinct, and compress about as well as real prose."""

import random
from functools import cache
from typing import Literal

from pydantic import BaseModel

LABELS = ["billing", "bug", "account", "other"]
LATIN, NON_LATIN = "etaoinshrdlucmfwypvbgk", "оеаинтсрвлкм请求支付账户错误"


class Ticket(BaseModel):
    label: Literal["billing", "bug", "account", "other"]
    confidence: float
    reason: str


class Entity(BaseModel):
    name: str
    count: int


class Nested(BaseModel):
    verdict: Ticket
    entities: list[Entity]


@cache
def _corpus(alphabet):
    chance = random.Random(0)
    words = ["".join(chance.choices(alphabet, k=chance.randint(2, 9))) for _ in range(5000)]
    return " ".join(chance.choices(words, [1 / rank for rank in range(1, 5001)], k=1_500_000))


def prose(number, length, alphabet=LATIN):
    corpus = _corpus(alphabet)
    start = number * 7_654_321 % (len(corpus) - length)
    return corpus[start : start + length]


def write_table(path, rows, *, size=600, alphabet=LATIN, change_every=0):
    import pyarrow as pa
    import pyarrow.parquet as pq

    length = round((size - 40) / (len(_corpus(alphabet)[:9999].encode()) / 9999))
    schema = pa.schema({"id": pa.int64(), "subject": pa.string(), "body": pa.string()})
    with pq.ParquetWriter(path, schema) as writer:
        for first in range(0, rows, 50_000):
            ids = range(first, min(rows, first + 50_000))
            edited = [" (edited)" * bool(change_every and n % change_every == 0) for n in ids]
            subjects = [f"Ticket {n}: {prose(n + 1, 20)}{edit}" for n, edit in zip(ids, edited, strict=True)]
            writer.write_table(pa.table([ids, subjects, [prose(n, length, alphabet) for n in ids]], schema=schema))
    return str(path)
