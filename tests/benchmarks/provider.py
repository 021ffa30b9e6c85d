"""The simulator in a process of its own, so that its work is not counted. Prints its URL, and ends with its input."""

import sys
import zlib

import pyarrow.parquet as pq

from deuz_airflow.testing import Answer, Simulator
from tests.benchmarks.tables import LABELS, prose
from tests.support.topics import answering


def answer(request):
    number = zlib.crc32(request.prompt.encode())
    if request.instructions == "Answer at length.":
        return Answer(prose(number, 10_000))
    if request.prompt == "Write 15 KB.":
        return Answer(prose(number, 15_000))
    flat = {"label": LABELS[number % 4], "confidence": number % 1000 / 1000, "reason": prose(number, 60)}
    if "entities" in (request.schema or {}).get("properties", {}):
        return {"verdict": flat, "entities": [{"name": f"item {n}", "count": n} for n in range(number % 4)]}
    return flat


if __name__ == "__main__":
    with Simulator(answer=answer, keep_requests=False) as simulator:
        if "--truth" in sys.argv:
            simulator.answer = answering(pq.read_table(sys.argv[-1], columns=["text", "truth"]), "topic 0")
        elif len(sys.argv) > 1:
            simulator.batch_seconds, simulator.latency = 86_000, {"status": float(sys.argv[1])}
        print(simulator.url, flush=True)
        sys.stdin.read()
