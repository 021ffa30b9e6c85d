"""Prints the figures of docs/performance.md and maintaining.md. To run some: `tox -e bench -- peers scale`."""

import json
import os
import shutil
import sqlite3
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from deuz_airflow import BatchClient, BatchRequest, run_table
from deuz_airflow.testing import ManualClock, Simulator
from tests.benchmarks.clouds import embeddings, hosts
from tests.benchmarks.contenders import KEY
from tests.benchmarks.distilling import distill, distill_scale, promise
from tests.benchmarks.dollars import dollars
from tests.benchmarks.export import export
from tests.benchmarks.large import FILES, KEYS, MEMORY
from tests.benchmarks.rig import ANTHROPIC, CHAT, Rig, best, object_store, provider, python, show
from tests.benchmarks.summaries import attachments, groups
from tests.benchmarks.tables import NON_LATIN


def peers(rig):
    """50,000 rows of 600 bytes and three fields, best of three"""
    ours = {}
    for model in (CHAT, ANTHROPIC, "openai:gpt-6-luna", "gemini:gemini-3.8-flash"):
        with provider() as url:
            prefix = model.partition(":")[0]
            ours[model] = rig.best_of(3, "run_table", url, 50_000, model=model)
            show(f"{prefix}: run_table", ours[model], f"{ours[model].cpu / ours[CHAT].cpu:.2f} x our chat figure")
            for peer in ("llm_batch_operator", "sdk_script") if model in (CHAT, ANTHROPIC) else ():
                theirs = rig.best_of(3, peer, url, 50_000, model=model)
                show(f"{prefix}: {peer}", theirs, f"{theirs.cpu / ours[model].cpu:.2f} x ours")


def scale(rig):
    """Larger tables and a rerun, best of three, and a report"""
    rounds = []
    for _ in range(3):
        with provider() as url:
            small, large = (rig.measure("run_table", url, rows) for rows in (100_000, 1_000_000))
            changed = rig.table(1_000_000, change_every=100)
            rounds.append((small, large, rig.measure("run_table", url, 1_000_000, changed, output=large.output)))
    small, large, again = map(best, zip(*rounds, strict=True))
    show("100,000 rows", small)
    show("1,000,000 rows", large, f"{large.cpu / small.cpu:.1f} x 100,000")
    show("the same with 1% changed", again, f"{again.cpu / large.cpu:.2f} x the first run")
    print("  round by round: " + ", ".join(f"{rerun.cpu / first.cpu:.2f}" for _, first, rerun in rounds))
    with provider() as url:
        page = rig.measure("report", url, 1_000_000, output=large.output)
        show("a report on it", page, f"{page.wall:.1f} s of wall time, {page.result / 1e6:.2f} MB page")
        show("100,000 prompts of 10 KB", rig.measure("run_table", url, 100_000, rig.table(100_000, size=10_000)))
        options = {"instructions": "Answer at length.", "max_output_tokens": 4096, "schema": None}
        show("100,000 answers of 10 KB", rig.measure("run_table", url, 100_000, **options))


def on_change(rig):
    """300,000 rows with 1% changed, as a plain rerun and with on_change="keep", best of three"""
    rows, changed, rounds = 300_000, rig.table(300_000, change_every=100), []
    keep, mended = {"on_change": "keep"}, {"on_change": "keep", "instructions": "Be brief."}
    for _ in range(3):
        with provider() as url:
            plain, kept = (rig.measure("run_table", url, rows, **options).output for options in ({}, keep))
            nights = [(changed, plain, {}), (changed, kept, mended), (None, kept, mended), (None, plain, mended)]
            rounds.append(
                [rig.measure("run_table", url, rows, table, output=out, **given) for table, out, given in nights]
            )
    rerun, *others = map(best, zip(*rounds, strict=True))
    show("a rerun", rerun)
    for name, figures in zip(
        ("the night of a change", "a later night", "a change to an output made without keep"), others, strict=True
    ):
        show(name, figures, f"{figures.cpu / rerun.cpu:.2f} x")


def ten_million(rig):
    """10,000,000 rows; needs about 25 GB of temporary disk"""
    with provider() as url:
        show("10,000,000 rows", rig.measure("run_table", url, 10_000_000))


def memory(rig):
    """Large cells, prompts and answers; needs about 8 GB of temporary disk"""
    _run_each(rig, MEMORY)


def keys(rig):
    """JSON Lines under 1 MB, whose 19,600 rows each hold one of many nested keys"""
    _run_each(rig, KEYS)


def _run_each(rig, cases):
    for name, case in cases.items():
        if "file" in case and not (rig.folder / case["file"]).exists():
            FILES[case["file"]](rig.folder / case["file"])
        if not case.get("again"):
            shutil.rmtree(rig.folder / "out", ignore_errors=True)
        with provider() as url:
            found = json.loads(python("-m", "tests.benchmarks.large", name, url, rig.folder).splitlines()[-1])
        print(f"  {name:<48}{found['cpu']:6.1f} s CPU{found['mb']:7.0f} MB  {found['result']}", flush=True)


def nights(rig):
    """365 nights to one path, each with 10 new rows in 1,000"""
    sim, output, seconds = Simulator(clock=ManualClock()), rig.folder / "labels.parquet", []
    wiring = {"api_key": sim.api_key, "base_url": sim.url, "transport": sim.transport, "clock": sim.clock}

    def run(night, path):
        rows, began = [{"text": f"row {n}"} for n in range(10 * night, 10 * night + 1000)], time.process_time()
        run_table(rows, path, model=ANTHROPIC, prompt="{{ row.text }}", **wiring)
        return time.process_time() - began

    for night in range(365):
        sim.clock.advance(86_400)
        run(night, output)
    history = [file.stat().st_size for file in (rig.folder / "_deuz/labels/history").iterdir()]
    print(f"  The history is {sum(history) / 1000:.0f} KB in {len(history)} files.")
    # A young output takes turns with the old one, so that both meet the same machine.
    for night in range(365, 405):
        sim.clock.advance(86_400)
        seconds.append((run(night, rig.folder / "young.parquet"), run(night, output)))
    young, old = (sum(each) / len(each) * 1000 for each in zip(*seconds[1:], strict=True))
    print(
        f"  A run takes {young:.0f} ms of CPU in the first 40 nights, and {old:.0f} after a year: {old / young:.2f} x"
    )


def waves(rig):
    """200,000 rows in the fewest batches, and in 200 waves that each wait for the last"""
    with provider() as url:
        fewest = rig.measure("run_table", url, 200_000)
        show("4 batches", fewest)
        many = rig.measure("run_table", url, 200_000, batch_size=1000, max_enqueued_tokens=600_000)
        show("200 waves", many, f"{many.cpu / fewest.cpu:.2f} x")

    with object_store() as (_, calls):
        marks, sim = [], Simulator(clock=ManualClock(), batch_seconds=600)
        run_table(
            [{"text": f"row {n:04}"} for n in range(200)],
            "s3://lake/out.parquet",
            model=CHAT,
            prompt="{{ row.text }}",
            max_enqueued_tokens=250,
            on_progress=lambda progress: progress.phase == "Sending" and marks.append(len(calls)),
            api_key=sim.api_key,
            base_url=sim.url,
            transport=sim.transport,
            clock=sim.clock,
        )
    each_wave = Counter(method for method, _ in calls[marks[2] : marks[4]])
    print(f"  calls to S3 in a step that collects one batch and sends the next: {dict(each_wave)}")


def triggers(_):
    """2,000 triggers in one event loop: its worst delay"""
    for seconds in (0, 10):
        with provider(str(seconds)) as url:
            job = BatchClient(ANTHROPIC, api_key=KEY, base_url=url).submit([BatchRequest(id="a", prompt="Wait.")])
            os.environ["AIRFLOW_CONN_DEUZ_DEFAULT"] = json.dumps({"conn_type": "deuz", "host": url, "password": KEY})
            found = json.loads(python("-m", "tests.benchmarks.triggers", ANTHROPIC, job.id).splitlines()[-1])
        worst, forced = (f"{found[name] * 1000:.0f} ms" for name in ("worst", "collection"))
        collection = f"a forced full collection of {found['objects']:,} objects takes {forced}"
        print(f"  status takes {seconds:2} s: {worst}; {collection}", flush=True)


def start_up(_):
    """Imports, best of five"""
    parse = (
        "import time; from airflow.sdk import DAG, BaseHook, BaseOperator, BaseSensorOperator\n"
        "def parse(): \n"
        "    from deuz_airflow import DeuzBatchOperator, DeuzBatchSensor, Limit, SharedBudget, SqlSource\n"
        "    DeuzBatchOperator(task_id='a', model='openai:a', source='a', prompt='a', output_path='a.parquet')\n"
        "with DAG('dag'):\n"
        "    BaseOperator(task_id='b'); start = time.perf_counter(); parse(); print(time.perf_counter() - start)"
    )
    print(f"  added to parsing a DAG: {min(float(python('-c', parse).split()[-1]) for _ in range(5)) * 1000:.0f} ms")
    times = []
    for _ in range(5):
        start = time.perf_counter()
        python(Path(sys.executable).with_name("deuz"), "--help")
        times.append(time.perf_counter() - start)
    print(f"  deuz --help: {min(times):.2f} s")


def interfaces(rig):
    """Each interface: ms of CPU for 10 rows / µs of CPU a row for 100,000"""
    with object_store() as (s3, _):
        _compare_interfaces(rig, {rows: _cases(rig, rows, s3) for rows in (10, 100_000)})


def _compare_interfaces(rig, cases):
    names = ("client", "run_table", "operator", "cli")
    print(f"  {'':<12}" + "".join(f"{name:>16}" for name in names))
    for case in cases[10]:
        cells = []
        with provider() as url:
            for name in names:
                # The client takes prompts, not sources.
                if name == "client" and case in ("CSV", "SQL", "S3"):
                    cells.append("-")
                    continue
                output = {"output": f"s3://lake/{name}-{{}}.parquet"} if case == "S3" else {}
                few, many = (
                    rig.measure(name, url, rows, **cases[rows][case], **{k: v.format(rows) for k, v in output.items()})
                    for rows in cases
                )
                cells.append(f"{few.cpu * 1000:.0f} / {many.micros:.1f}")
        print(f"  {case:<12}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def _cases(rig, rows, s3):
    frame, csv, database = pd.read_parquet(rig.table(rows)), rig.new_path(".csv"), rig.new_path(".db")
    frame.to_csv(csv, index=False)
    frame.to_sql("tickets", sqlite3.connect(database), index=False)
    s3.upload_file(rig.table(rows), "lake", f"in/{rows}.parquet")
    return {
        "Parquet": {},
        "CSV": {"source": csv},
        "SQL": {"source": f"sqlite:///{database}"},
        "S3": {"source": f"s3://lake/in/{rows}.parquet"},
        "a budget": {"budget_usd": 1000},
        "nested": {"schema": "nested"},
        "non-Latin": {"source": rig.table(rows, alphabet=NON_LATIN)},
    }


PARTS = {
    part.__name__: part
    for part in (
        peers,
        scale,
        memory,
        keys,
        nights,
        on_change,
        waves,
        triggers,
        start_up,
        interfaces,
        dollars,
        export,
        groups,
        attachments,
        embeddings,
        hosts,
        distill,
        promise,
        distill_scale,
        ten_million,
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or [*PARTS][:-1]:
        print(f"{name}: {PARTS[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(prefix="deuz-bench-") as folder:
            PARTS[name](Rig(Path(folder)))
