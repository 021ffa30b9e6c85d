"""`deuz demo` as a newcomer gets it: installed, and far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.report.runs import Runs

CHECKOUT = Path(__file__).parents[2]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def uv(*arguments):
    return run(sys.executable, "-m", "uv", *arguments)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as it is now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("deuz_airflow", "dags"):
        shutil.copytree(CHECKOUT / name, folder / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *arguments)
    return folder


@pytest.fixture(scope="module")
def install(tmp_path_factory):
    """Into one environment, so that the dependencies are set up once. It has none of the test dependencies."""
    venv = tmp_path_factory.mktemp("venv")
    uv("venv", "--python", sys.executable, venv)

    def install(requirement):
        uv("pip", "install", "--python", venv, "--reinstall-package", "deuz-airflow", requirement)
        return venv / "bin/deuz"

    return install


@pytest.fixture
def shell(tmp_path):
    """A user with an Airflow of their own, which would break the demo if it were used."""
    own = {
        "HOME": str(tmp_path / "home"),
        "AIRFLOW_HOME": str(tmp_path / "airflow"),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{tmp_path}/theirs.db",
        "AIRFLOW__CORE__DAGS_FOLDER": str(tmp_path / "dags"),
        "AIRFLOW_CONN_DEUZ_DEFAULT": json.dumps({"conn_type": "deuz", "host": "http://127.0.0.1:0", "password": "x"}),
    }
    (tmp_path / "home").mkdir()
    return {"cwd": tmp_path, "env": {"PATH": os.defpath} | own}


@pytest.mark.packaging
def test_the_demo_runs_twice_from_a_built_wheel(repository, install, shell, tmp_path, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    uv("build", repository, "--out-dir", dist)
    deuz = install(next(dist.glob("*.whl")))

    first = run(deuz, "demo", **shell)
    for words in ("ticket_id", "300 succeeded", "billing", "Cost    $0.00", "deuz-demo/labels.parquet", "simulated"):
        assert words in first.stdout
    assert "example_dags" in first.stdout
    assert len(first.stderr.splitlines()) < 5
    assert {path.name for path in tmp_path.iterdir()} == {"deuz-demo", "home"}
    assert not (tmp_path / "home/airflow").exists()

    second = json.loads(run(deuz, "demo", "--json", **shell).stdout)
    status = json.loads(run(deuz, "status", "deuz-demo", "--json", **shell).stdout)
    assert status["outputs"][0]["spent_usd"] == second["cost_usd"] > 0


@pytest.mark.packaging
def test_the_demo_runs_from_a_git_url(repository, install, shell):
    deuz = install(f"git+{repository.as_uri()}")

    result = json.loads(run(deuz, "demo", "--json", **shell).stdout)
    rows = pq.read_table(result["output_path"])
    assert rows["ticket_id"].to_pylist() == [str(number) for number in range(1, 301)]
    assert set(rows["label"].to_pylist()) == set(result["labels"]) == {"billing", "bug", "account", "other"}
    assert "Answers by" in Path(result["report_path"]).read_text(encoding="utf-8")


def test_the_demo_does_not_replace_an_output_that_is_not_its_own(deuz):
    Runs().finished("deuz-demo/labels.parquet", 3)

    result = deuz("demo")
    assert result.code == 1
    assert "left alone" in result.err
    assert pq.read_metadata("deuz-demo/labels.parquet").num_rows == 3
