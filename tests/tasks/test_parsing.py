import copy
import json
import subprocess
import sys

import pandas as pd
import pytest
from upath import UPath

from deuz_airflow import (
    BatchError,
    DeuzBatchOperator,
    DeuzCollectOperator,
    DeuzEstimateOperator,
    DeuzSubmitOperator,
    Limit,
    SharedBudget,
    SqlSource,
)
from tests.support.airflow_dags import new_dag
from tests.support.airflow_server import EXAMPLE_DAGS
from tests.support.airflow_versions import DagSerialization, task
from tests.tasks.jobs import MODEL, Mood, job, rows

FORMS = {
    "operator": lambda options: DeuzBatchOperator(task_id="t", **options),
    "estimate": lambda options: DeuzEstimateOperator(task_id="t", **options),
    "partial": lambda options: DeuzSubmitOperator.partial(task_id="t", **options).expand(encoding=["utf-8"]),
    "decorator": lambda options: task.deuz_batch(**{name: options[name] for name in options if name != "source"}),
}


@task
def upstream():
    return "text"


def modules_loaded_by(code, *arguments):
    script = f"import runpy, sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return set(done.stdout.split())


def test_parsing_and_triggers_load_nothing_heavy():
    code = "for file in sys.argv[1:]: runpy.run_path(file)\nassert 'deuz_airflow.core.wire.gateway' not in sys.modules"
    loaded = modules_loaded_by(
        f"{code}\nimport deuz_airflow.triggers, deuz_airflow.decorators", *EXAMPLE_DAGS.glob("*.py")
    )
    assert "deuz_airflow.operators" in loaded
    assert not loaded & {"pandas", "pyarrow", "numpy", "duckdb", "genai_prices"}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"max_attempts": 0}, "`max_attempts`"),
        ({"budget_usd": -1}, "`budget_usd`"),
        ({"model": "together:x"}, "prefix 'together'"),
        ({"output_schema": "Mood"}, "`output_schema`"),
    ],
)
def test_a_bad_option_fails_when_the_dag_is_parsed(form, mistake, message):
    with new_dag(), pytest.raises(BatchError, match=message):
        FORMS[form](job("out.parquet", **mistake))


@pytest.mark.parametrize("form", FORMS)
def test_an_unknown_option_fails_when_the_dag_is_parsed(form):
    # Airflow checks the names of `partial` itself.
    with new_dag(), pytest.raises((BatchError, TypeError), match=r"did you mean `budget_usd`|argument 'budget'"):
        FORMS[form](job("out.parquet", budget=5))


@pytest.mark.parametrize("form", FORMS)
def test_a_task_output_is_refused_as_the_prompt(form):
    with new_dag(), pytest.raises(BatchError, match="Pass it in `vars`"):
        FORMS[form](job("out.parquet", prompt=upstream()))


def test_a_task_output_inside_inline_rows_is_refused():
    with new_dag(), pytest.raises(BatchError, match="Have a task return them"):
        DeuzBatchOperator(task_id="t", **job("out.parquet", source=[{"text": upstream()}]))


def test_default_args_reach_every_option():
    with new_dag(default_args={"model": MODEL, "max_attempts": 7, "deuz_conn_id": "other", "deferrable": False}):
        made = DeuzSubmitOperator(task_id="t", source="in.csv", output_path="out.parquet", prompt="{{ row.a }}")
        collect = DeuzCollectOperator(task_id="c", run=made.output)
    assert (made.model, made.max_attempts, made.deuz_conn_id, collect.deferrable) == (MODEL, 7, "other", False)


@pytest.mark.parametrize("form", ["operator", "partial"])
@pytest.mark.parametrize(
    "options",
    [
        lambda output: {"source": output},
        lambda output: {"vars": {"word": output}},
        lambda output: {"source": SqlSource("db", "SELECT :word", {"word": output})},
    ],
)
def test_a_task_waits_for_the_outputs_that_it_uses(form, options):
    with new_dag():
        made = FORMS[form](job("out.parquet", **options(upstream())))
    assert made.upstream_task_ids == {"upstream"}


@pytest.mark.parametrize("form", ["operator", "partial"])
@pytest.mark.parametrize("kind", [list, pd.DataFrame, iter])
def test_the_serialized_dag_is_stable_and_holds_no_cell_or_password(form, kind):
    def serialized():
        budget = SharedBudget("postgresql://user:hunter2@127.0.0.1/db", {"team": Limit(usd=5)})
        with new_dag() as dag:
            FORMS[form](job("o.parquet", source=kind(rows(2, "private")), output_schema=Mood, shared_budget=budget))
        return json.dumps(DagSerialization.to_dict(copy.deepcopy(dag))).replace(dag.dag_id, "")

    text = serialized()
    assert "private" not in text
    assert "hunter2" not in text
    assert text == serialized()


def test_a_path_on_a_store_keeps_its_options():
    path = UPath("memory://lake/in.csv", marker="kept")
    with new_dag():
        made = DeuzBatchOperator(task_id="t", **job("out.parquet", source=path, reuse_from=path))
    assert made.given_source({}).storage_options == made.reuse_from.storage_options == {"marker": "kept"}
