"""How many rows distilling sends, and whether it keeps its promise."""

import json
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.rig import provider, show
from tests.real_server import banking77
from tests.support.topics import agreement_in, as_lists, distilled, schema_for, topics, varied

EMBEDDER = "Xenova/all-MiniLM-L6-v2"
SEEDS = range(10)


def _pool():
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def _embedded(texts):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(EMBEDDER, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    model = onnxruntime.InferenceSession(hf_hub_download(EMBEDDER, "onnx/model.onnx"))
    vectors = np.zeros((len(texts), 384), "f4")
    for rows in np.array_split(np.argsort([len(text) for text in texts]), 200):
        encoded = tokenizer.encode_batch([texts[row] for row in rows])
        ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
        states = model.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})[0]
        vectors[rows] = (states * mask[..., None]).sum(axis=1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _teachers():
    rows = banking77.read(banking77.TRAIN) + banking77.read(banking77.TEST)
    texts, recorded = [row["text"] for row in rows], banking77.read(banking77.RECORDED)
    table = pa.table({"text": texts, "embedding": as_lists(_embedded(texts))})
    tested = table.take([texts.index(row["text"]) for row in recorded])
    return {
        "the published labels": table.append_column("truth", [[row["category"] for row in rows]]),
        "run_a": tested.append_column("truth", [[row["run_a"] or "none" for row in recorded]]),
    }


_read = cache(pq.read_table)


def _once(table, wish):
    with tempfile.TemporaryDirectory() as folder:
        run = distilled(table, f"{folder}/out.parquet", **wish)
    return run.sent, run.agreement, run.summary


def _ours(path, wish):
    return _once(_read(path), wish)


def _tracer(path, share, target):
    """It is given the labels of a random sample, and defers what it will of the rest."""
    import tracer

    table = _read(path)
    order = np.random.default_rng(0).permutation(len(table))
    sample, rest = (table.take(rows) for rows in np.split(order, [int(share * len(table))]))
    known, unknown = (np.stack(each["embedding"].to_numpy()) for each in (sample, rest))
    config = tracer.FitConfig(
        target_teacher_agreement=target,
        frontier_targets=(target,),
        skip_candidates=("dt", "rf", "et", "gbt", "xgb"),
        verbose=False,
    )
    with tempfile.TemporaryDirectory() as folder:
        lines = (json.dumps({"input": row["text"], "teacher": row["truth"]}) for row in sample.to_pylist())
        (traces := Path(folder, "traces.jsonl")).write_text("\n".join(lines))
        if not tracer.fit(traces, f"{folder}/fitted", embeddings=known, config=config).manifest.selected_method:
            return 1.0, 1.0
        routed = tracer.load_router(f"{folder}/fitted").predict_batch(unknown)
    handled = np.array(routed["handled"], bool)
    wrong = handled & (np.array(routed["labels"], object) != rest["truth"].to_numpy())
    return 1 - handled.sum() / len(table), 1 - wrong.sum() / len(table)


def distill(rig):
    """Banking77: the share of rows that are sent, as the mean of ten seeds"""
    teachers = _teachers()
    with _pool() as pool:
        for (teacher, table), agreement in product(teachers.items(), (0.95, 0.98)):
            pq.write_table(table, path := rig.new_path(".parquet"))
            print(f"  {len(table):,} rows with {teacher}, for {agreement:.0%} agreement")
            for name, features in (("vectors", "embedding"), ("words", None)):
                wishes = [{"agreement": agreement, "features": features, "seed": seed} for seed in SEEDS]
                sent, agreed, summaries = zip(*pool.map(_ours, [path] * len(SEEDS), wishes), strict=True)
                print(
                    f"    {name:<8}{fmean(sent):6.1%} sent ({min(sent):.1%} to {max(sent):.1%}), {fmean(agreed):.1%} "
                    f"agree (at least {min(agreed):.2%}), {max(each.rounds for each in summaries)} rounds at most",
                    flush=True,
                )
            # Its target is for the rows that it answers, so a looser one may still do for the whole table.
            settings = list(product((0.15, 0.25), (agreement, round(1 - 1.4 * (1 - agreement), 3))))
            tries = list(pool.map(_tracer, [path] * len(settings), *zip(*settings, strict=True)))
            sent, agreed = min((each for each in tries if each[1] >= agreement), default=(1, 1))
            print(f"    TRACER  {sent:6.1%} sent, {agreed:.1%} agree, the best of {len(settings)} settings", flush=True)


def _varied(seed):
    return _once(*varied(seed))


def promise(_):
    """300 synthetic tables, from easy to hopeless, with noisy labels and repeated rows"""
    with _pool() as pool:
        runs = list(pool.map(_varied, range(300)))
    local = [(agreed, summary) for _, agreed, summary in runs if summary.rows_local]
    print(
        f"  {len(local)} had local answers, and {fmean(sent for sent, *_ in runs):.0%} of a table was sent on average"
    )
    print(f"  below the promise: {sum(agreed < summary.agreement for agreed, summary in local)}")
    print(f"  below the bound in the summary: {sum(agreed < summary.bound for agreed, summary in local)}")


def distill_scale(rig):
    """Easy synthetic rows of five labels"""
    schema = schema_for(f"topic {n}" for n in range(5))
    tables = {rows: rig.new_path(".parquet") for rows in (10, 50_000, 1_000_000)}
    for rows, path in tables.items():
        pq.write_table(topics(rows), path)
    cases = [("run_table", 1_000_000, features) for features in ("embedding", None)]
    for interface, rows, features in cases + [(each, 50_000, "embedding") for each in ("run_table", "operator", "cli")]:
        job = {"prompt": "{{ row.text }}", "output_schema": schema, "distill": {"features": features}}
        with provider("--truth", tables[rows]) as url:
            figures = rig.measure(interface, url, rows, tables[rows], small=tables[10], **job)
        output = pq.read_table(figures.output, columns=["label", "truth", "llm_tier"])
        sent = np.mean(output["llm_tier"].to_numpy() != "local")
        note = f"{sent:.2%} sent, {agreement_in(output):.1%} agree"
        show(f"{rows:,} from {'vectors' if features else 'words'}, {interface}", figures, note)
