"""Starts providers and contenders, and keeps the tables that they share."""

import itertools
import json
import logging
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from statistics import fmean
from types import SimpleNamespace

from tests.benchmarks.tables import write_table
from tests.support.s3 import s3_server

CHAT, ANTHROPIC = "openai-chat:gpt-6-luna", "anthropic:claude-haiku-5-5"


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(done.stdout[-2000:] + done.stderr[-4000:])
    return done.stdout


@contextmanager
def provider(*arguments):
    command = [sys.executable, "-m", "tests.benchmarks.provider", *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


@contextmanager
def object_store():
    """S3 on loopback with the bucket `lake`. Gives a client, and the growing list of its calls' methods and keys."""
    import boto3

    calls, log = [], logging.getLogger("werkzeug")
    log.setLevel(logging.INFO)
    log.filters = [lambda record: calls.extend(re.findall(r"([A-Z]+) /lake/?(\S*)", record.getMessage()))]
    with s3_server() as url:
        os.environ["AWS_ENDPOINT_URL"] = url
        client = boto3.client("s3")
        client.create_bucket(Bucket="lake")
        yield client, calls


def best(tries):
    """The try with the least CPU, since noise only adds to it, but with the most memory that any took."""
    fastest = min(tries, key=lambda figures: figures.cpu)
    return SimpleNamespace(**vars(fastest) | {"mb": max(figures.mb for figures in tries)})


def mean(tries):
    """Of the CPU, again with the most memory."""
    means = {name: fmean(getattr(figures, name) for figures in tries) for name in ("cpu", "micros")}
    return SimpleNamespace(**means, mb=max(figures.mb for figures in tries))


def side_by_side(short, long):
    """Repeats the short job for as long as the long one takes, on the same core.

    A shared machine's speed drifts by more than the ratio of two such jobs can bear, and this way both meet the same.
    """
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [max(cores)])
    try:
        with ThreadPoolExecutor(1) as pool:
            running, tries = pool.submit(long), [short()]
            while not running.done():
                tries.append(short())
    finally:
        os.sched_setaffinity(0, cores)
    return mean(tries), running.result()


def show(name, figures, note=""):
    print(f"  {name:<44}{figures.cpu:8.2f} s CPU{figures.micros:9.1f} µs a row{figures.mb:7.0f} MB  {note}", flush=True)


class Rig:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()
        self.table = cache(lambda rows, **kind: write_table(self.new_path(".parquet"), rows, **kind))
        os.environ.update(
            AIRFLOW_HOME=str(folder / "airflow"),
            AIRFLOW__CORE__LOAD_EXAMPLES="False",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
        )

    def new_path(self, suffix):
        return str(self.folder / f"{next(self._numbers)}{suffix}")

    def measure(
        self, contender, url, rows, source=None, *, model=CHAT, schema="flat", output=None, small=None, **options
    ):
        """CPU and wall seconds, µs of CPU a row, and peak MB. `small` is a source to warm up on."""
        job = {
            "url": url,
            "source": source or self.table(rows),
            "output": output or self.new_path(".parquet"),
            "model": model,
            "schema": schema,
            "options": options,
            "figures": self.new_path(".json"),
        }
        small = small or (source if rows == 10 and source else self.table(10))
        job["warm_up"] = {"source": small, "output": self.new_path(".parquet")}
        python("-m", "tests.benchmarks.contenders", contender, json.dumps(job))
        figures = SimpleNamespace(**json.loads((self.folder / job["figures"]).read_text()), output=job["output"])
        assert contender == "report" or figures.result == rows, f"{contender} answered {figures.result} of {rows} rows"
        figures.micros = figures.cpu / rows * 1e6
        return figures

    def best_of(self, times, *arguments, **options):
        return best([self.measure(*arguments, **options) for _ in range(times)])
