"""Embeddings, and the hosts whose files go through a bucket."""

import json
import os
from contextlib import contextmanager

import fsspec

from tests.benchmarks.rig import CHAT, best, object_store, provider, show
from tests.support import stores

EMBEDDER = "openai:text-embedding-3-small"
_AS_VECTORS = {"schema": None, "embed": True}


def embeddings(rig):
    """Texts of 600 bytes by batch on OpenAI; needs about 10 GB of temporary disk"""

    def measure(contender, rows, **options):
        with provider() as url:
            return rig.measure(contender, url, rows, **{"model": EMBEDDER} | _AS_VECTORS | options)

    show("100,000 of 1,536 dimensions: embed_table", ours := measure("run_table", 100_000))
    for encoding in ("float", "base64"):
        theirs = measure("embedding_script", 100_000, encoding=encoding)
        show(f"a script that asks for {encoding}", theirs, f"{theirs.cpu / ours.cpu:.2f} x ours")
    show("the same again, all reused", measure("run_table", 100_000, output=ours.output))
    show("1,000,000 of 256 dimensions", measure("run_table", 1_000_000, dimensions=256))
    for rows in (10, 20_000):
        for interface in ("run_table", "operator", "cli"):
            show(f"{rows:,} of 1,536, {interface}", measure(interface, rows))
    show("20,000 of 1,536, directly", measure("run_table", 20_000, tier="standard"))


@contextmanager
def _cloud_storage(folder):
    with stores.emulator("gs", folder) as relay:
        options = stores.options_for("gs", f"http://127.0.0.1:{relay.store_port}")
        os.environ["FSSPEC_GS"] = json.dumps(options)
        fsspec.filesystem("gs", **options).mkdir("lake")
        yield


def hosts(rig):
    """50,000 rows as in `peers`, best of three. The buckets are emulators on loopback"""
    os.environ.update(BEDROCK_BATCH_ROLE_ARN="arn:aws:iam::123456789012:role/batches", GOOGLE_CLOUD_PROJECT="dummy")
    os.environ.update(GOOGLE_CLOUD_LOCATION="us-east5")
    on_s3, on_gs = {"staging_path": "s3://lake/staging"}, {"staging_path": "gs://lake/staging"}
    # So that the rows which warm a process up make a batch too, and the store's library is loaded by then.
    on_s3["small"] = rig.table(100)
    cases = {
        CHAT: ("", {}),
        "groq:openai/gpt-oss-120b": ("/groq", {}),
        "mistral:mistral-small-latest": ("/mistral", {}),
        "bedrock:us.anthropic.claude-haiku-5-5": ("/bedrock", on_s3),
        "bedrock:amazon.nova-lite-v1:0": ("/bedrock", on_s3),
        "vertex:gemini-3.8-flash": ("/vertex", on_gs),
        "vertex:claude-haiku-5-5": ("/vertex", on_gs),
    }
    tries = {model: [] for model in cases}
    with object_store(), _cloud_storage(rig.folder):
        for model, (path, options) in [*cases.items()] * 3:
            with provider() as url:
                tries[model].append(rig.measure("run_table", url + path, 50_000, model=model, **options))
    for model, figures in tries.items():
        show(model, best(figures), f"{best(figures).cpu / best(tries[CHAT]).cpu:.2f} x our chat figure")
