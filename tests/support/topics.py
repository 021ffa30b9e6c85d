"""Synthetic tables to distil, and a simulated model whose answer for every row is known beforehand."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from deuz_airflow import Distill, run_table
from deuz_airflow.testing import ManualClock, Simulator

MODEL = "openai-chat:gpt-6-luna"
_DIMENSIONS = 16


def schema_for(labels):
    field = {"type": "string", "enum": sorted(set(labels))}
    return {"type": "object", "properties": {"label": field}, "required": ["label"]}


def as_lists(vectors):
    return pa.FixedSizeListArray.from_arrays(pa.array(vectors.astype("f4").ravel()), vectors.shape[1])


def topics(rows, seed=0, *, among=range(5), blur=0.5, noise=0.0, repeats=0, shares=None):
    """Rows about those topics, as words and as vectors. `truth` is what the model says, which `noise` makes random.

    `blur` is how far a row strays from its topic. `repeats` more rows are copies, most of them of a few rows.
    """
    chance, among = np.random.default_rng(seed), np.array(among)
    topic = chance.choice(among, rows, p=shares)
    centres = np.random.default_rng(0).normal(size=(100, _DIMENSIONS))
    vectors = centres[topic] + chance.normal(scale=blur, size=(rows, _DIMENSIONS))
    own = chance.integers(8, size=(rows, 5)) + 8 * topic[:, None]
    words = np.where(chance.random((rows, 5)) < blur / 2, chance.integers(800, size=(rows, 5)), own)
    vocabulary = np.array(
        ["".join(each) for each in np.random.default_rng(0).choice([*"abcdefghiklmnoprst"], (800, 6))]
    )
    texts = [f"{' '.join(each)} #{seed}-{n}" for n, each in enumerate(vocabulary[words].tolist())]
    truth = np.where(chance.random(rows) < noise, chance.choice(among, rows), topic)
    table = pa.table({"text": texts, "embedding": as_lists(vectors), "truth": [f"topic {n}" for n in truth]})
    return table.take(chance.permutation(np.append(np.arange(rows), (chance.zipf(1.5, repeats) - 1) % rows)))


def answering(table, otherwise=None):
    truth = dict(zip(table["text"].to_pylist(), table["truth"].to_pylist(), strict=True))
    return lambda request: json.dumps({"label": truth.get(request.prompt, otherwise)})


def agreement_in(output):
    return float(np.mean(output["label"].to_numpy() == output["truth"].to_numpy()))


def distilled(table, path, **wish):
    """One run on a simulator of its own."""
    sim = Simulator(answer=answering(table), clock=ManualClock())
    wiring = {"api_key": sim.api_key, "base_url": sim.url, "transport": sim.transport, "clock": sim.clock}
    job = {"model": MODEL, "prompt": "{{ row.text }}", "output_schema": schema_for(table["truth"].to_pylist())}
    summary = run_table(table, path, **job, keep=["truth"], distill=Distill(**wish), **wiring).distill
    output = pq.read_table(path)
    return SimpleNamespace(summary=summary, output=output, agreement=agreement_in(output), sent=1 - summary.share_local)


def varied(seed):
    """A table and a wish, from easy to hopeless."""
    chance = np.random.default_rng([seed, 1])
    rows, agreement = int(chance.integers(2000, 5000)), float(chance.choice([0.9, 0.95, 0.95, 0.98]))
    table = topics(
        rows,
        seed,
        among=range(chance.integers(2, 20)),
        blur=chance.uniform(0.4, 1.4),
        noise=chance.choice([0, 0.02, 0.05, 0.1, 0.2]),
        repeats=int(rows * chance.choice([0, 0.1, 1])),
    )
    return table, {"agreement": agreement, "features": "embedding" if seed % 4 else None, "seed": seed}
