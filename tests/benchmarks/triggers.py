"""How long 2,000 waiting triggers hold up their event loop: `python -m tests.benchmarks.triggers URL`."""

import asyncio
import gc
import json
import logging
import os
import sys
import time
from dataclasses import asdict

from deuz_airflow import BatchClient, BatchRequest
from deuz_airflow.table.waiting import Wait
from deuz_airflow.triggers import DeuzBatchTrigger
from tests.benchmarks.contenders import KEY

TRIGGERS = 2000
MODEL = "anthropic:claude-haiku-5-5"


async def measure(batch_id):
    async def look_once():
        now = time.time()
        wait = Wait(MODEL, [batch_id], 60, now, now, 3600, "Waiting", 1, 0, 0)
        return [event async for event in DeuzBatchTrigger("deuz_default", asdict(wait)).run()]

    # As Airflow 3.4's triggerer does with what it has loaded, before it starts its event loop.
    gc.freeze()
    await look_once()
    collections = []
    gc.callbacks.append(lambda *_: collections.append(time.perf_counter()))
    tasks, worst, worst_own = [], 0, 0
    while len(tasks) < TRIGGERS or not all(task.done() for task in tasks[::-1]):
        # Airflow's triggerer also yields to the loop after each trigger that it starts.
        starting = len(tasks) < TRIGGERS
        if starting:
            tasks.append(asyncio.create_task(look_once()))
        pause, before = 0 if starting else 0.005, time.perf_counter()
        collections.clear()
        await asyncio.sleep(pause)
        delay = time.perf_counter() - before - pause
        collecting = sum(end - start for start, end in zip(collections[::2], collections[1::2], strict=False))
        worst, worst_own = max(worst, delay), max(worst_own, delay - collecting)
    assert all(len(task.result()) == 1 for task in tasks)
    return {"worst": worst, "without_gc": worst_own}


if __name__ == "__main__":
    logging.disable(logging.INFO)
    url = sys.argv[1]
    os.environ["AIRFLOW_CONN_DEUZ_DEFAULT"] = json.dumps({"conn_type": "deuz", "host": url, "password": KEY})
    job = BatchClient(MODEL, api_key=KEY, base_url=url).submit([BatchRequest(id="a", prompt="Wait.")])
    print(json.dumps(asyncio.run(measure(job.id))))
