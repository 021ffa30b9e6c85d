"""Installs llama.cpp, OGX and two small models into a cache folder, and runs the servers on loopback."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from tests.support.ports import free_port

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "deuz-airflow" / "real-server"
PROGRAMS = CACHE / "programs"
PYTHON = PROGRAMS / "bin" / "python"

CONDA_PACKAGES = ["llama.cpp=9222=cpu*", "python=3.12", "pip"]
# With a very long HF_HUB_ETAG_TIMEOUT, huggingface_hub 2.10 raises OverflowError as it connects.
PYPI_PACKAGES = ["ogx==1.5.0", "gguf", "huggingface_hub<2", "safetensors"]
# OGX takes a model for an embedding model if its alias has "embed" in it.
MODELS = {"smol": "HuggingFaceTB/SmolLM2-135M-Instruct", "embedder": "sentence-transformers/all-MiniLM-L6-v2"}
CONTEXT_TOKENS = 1024
EMBEDDING_TOKENS = 512

_FETCH_MODEL = Path(__file__).with_name("fetch_model.py")
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}
_START_SECONDS = 300


def install():
    """Does nothing once these versions are there. An install that was interrupted starts over."""
    receipt, wanted = CACHE / "installed.json", json.dumps([CONDA_PACKAGES, PYPI_PACKAGES, MODELS])
    if receipt.exists() and receipt.read_text() == wanted:
        return
    if not shutil.which("micromamba"):
        pytest.fail("These tests install llama.cpp with micromamba. Put micromamba on the PATH.")
    shutil.rmtree(CACHE, ignore_errors=True)
    CACHE.mkdir(parents=True)
    for command in (
        ["micromamba", "create", "-qy", "-p", PROGRAMS, "--override-channels", "-c", "conda-forge", *CONDA_PACKAGES],
        [PYTHON, "-m", "pip", "install", "-q", "--no-compile", *PYPI_PACKAGES],
        *([PYTHON, _FETCH_MODEL, name, _weights(alias)] for alias, name in MODELS.items()),
    ):
        subprocess.run(["nice", *command], env=os.environ | _NO_TELEMETRY, check=True)
    receipt.write_text(wanted)


def _weights(alias):
    return CACHE / f"{alias}.gguf"


def running_llama(folder):
    return _running_model(folder, "smol", "--ctx-size", str(CONTEXT_TOKENS))


def running_embedder(folder):
    return _running_model(folder, "embedder", "--ctx-size", str(EMBEDDING_TOKENS), "--embeddings")


def _running_model(folder, alias, *flags):
    port = free_port()
    command = [PROGRAMS / "bin" / "llama-server", "--model", _weights(alias), "--alias", alias, "--offline", "--no-ui"]
    command += ["--threads", "1", "--parallel", "1", "--cache-ram", "0", *flags]
    return _running([*command, "--host", "127.0.0.1", "--port", str(port)], folder, port)


def running_ogx(folder, llama_url):
    def provider(name, kind, **config):
        return [{"provider_id": name, "provider_type": kind, "config": config}]

    def table(name):
        return {"backend": "sql_default", "table_name": name}

    port, in_turn = free_port(), {"max_concurrent_requests_per_batch": 1}
    providers = {
        "inference": provider("local", "remote::llama-cpp-server", base_url=f"{llama_url}/v1"),
        "files": provider("files", "inline::localfs", storage_dir="files", metadata_store=table("files")),
        "batches": provider("batches", "inline::reference", sqlstore=table("batches"), **in_turn),
        "messages": provider(
            "messages", "inline::builtin", kvstore={"backend": "kv_default", "namespace": "messages"}, **in_turn
        ),
    }
    backends = {
        "kv_default": {"type": "kv_sqlite", "db_path": str(folder / "kv.db")},
        "sql_default": {"type": "sql_sqlite", "db_path": str(folder / "sql.db")},
    }
    config = {
        "version": 2,
        "distro_name": "tests",
        "apis": list(providers),
        "providers": providers,
        "storage": {"backends": backends},
        # Without a host, OGX listens on every interface.
        "server": {"host": "127.0.0.1", "port": port, "insecure": True},
    }
    (folder / "ogx.yaml").write_text(json.dumps(config))
    return _running([PROGRAMS / "bin" / "ogx", "run", "ogx.yaml"], folder, port, OGX_CONFIG_DIR=str(folder))


@contextmanager
def _running(command, folder, port, **variables):
    """Gives the server's URL once it lists its models."""
    url, log = f"http://127.0.0.1:{port}", folder / "server.log"
    environment = os.environ | _NO_TELEMETRY | variables
    with (
        log.open("wb") as output,
        subprocess.Popen(["nice", *command], cwd=folder, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _lists_models(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    pytest.fail(f"{command[0].name} did not start:\n{log.read_text()[-4000:]}")
                time.sleep(0.5)
            yield url
        finally:
            server.kill()


def _lists_models(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/v1/models").is_success
    return False
