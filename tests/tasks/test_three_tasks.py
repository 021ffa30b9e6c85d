import shutil
from datetime import timedelta

import pytest
from pydantic import BaseModel

from deuz_airflow import DeuzBatchSensor, DeuzCollectOperator, DeuzSubmitOperator, Distill
from tests.support.airflow_dags import new_dag
from tests.support.airflow_versions import VERSION, task, task_group
from tests.support.facts import PROMPT, Day, facts_of, messages, pass_on_facts
from tests.support.topics import answering, schema_for, topics
from tests.tasks.jobs import MODEL, Mood, calls, column, job, release_after, rows, write

QUICK = {"multiple_outputs": False}


class Size(BaseModel):
    size: int


RESCHEDULE = {"deferrable": False, "mode": "reschedule"}
NOT_ON_3_0 = pytest.mark.skipif(VERSION == (3, 0), reason="its dag.test() can't reschedule any sensor")


def three_tasks(options, **sensor):
    with new_dag(default_args=QUICK) as dag:
        submit = DeuzSubmitOperator(task_id="submit", **options)
        wait = DeuzBatchSensor(task_id="wait", run=submit.output, **sensor)
        wait >> DeuzCollectOperator(task_id="collect", run=submit.output)
    return dag


@pytest.mark.parametrize("sensor", [{}, {"deferrable": False}, pytest.param(RESCHEDULE, marks=NOT_ON_3_0)])
def test_the_sensor_waits_and_the_connection_and_schema_follow_the_run(run_dag, sim, connect, tmp_path, sensor):
    key = sim.add_key()
    release_after(sim, 2)
    options = job(tmp_path / "o.parquet", output_schema=Mood, deuz_conn_id=connect("own", host=sim.url, password=key))
    run_dag(three_tasks(options, **sensor)).succeeded()
    assert set(column(tmp_path / "o.parquet", "mood")) <= {"glad", "sad"}
    assert {call.headers["x-api-key"] for call in sim.calls} == {key}


def test_three_tasks_merge_a_long_group_that_the_last_two_never_read(run_dag, sim, tmp_path):
    sim.answer, source = pass_on_facts, messages("acme", 40)
    release_after(sim, 2)
    grouping = {"group_by": "customer", "order_by": "sent_at", "max_group_tokens": 1500}
    merge_prompt = "{{ row.customer }}:{% for r in rows %} {{ r.summary }}{% endfor %}"
    options = job(tmp_path / "o.parquet", source=source, prompt=PROMPT, output_schema=Day, merge_prompt=merge_prompt)
    run_dag(three_tasks(options | grouping)).succeeded()
    assert column(tmp_path / "o.parquet", "summary") == [" ".join(facts_of(source, "acme"))]
    assert sim.requests[-1].prompt.startswith("acme: FACT-acme-0 ")


def test_three_tasks_distil_a_table(run_dag, sim, tmp_path):
    table = topics(2000, blur=1.2)
    sim.answer, schema = answering(table), schema_for(table["truth"].to_pylist())
    release_after(sim, 2)
    options = {"source": write(table, tmp_path / "in.parquet"), "distill": Distill(features="embedding")}
    run_dag(three_tasks(job(tmp_path / "o.parquet", output_schema=schema, **options))).succeeded()
    assert column(tmp_path / "o.parquet", "llm_tier").count("local") == 2000 - len(sim.requests) > 1000


def test_the_submit_task_waits_for_its_canary_and_ends_only_once_the_rest_is_sent(run_dag, sim, tmp_path):
    release_after(sim, 2)
    with new_dag(default_args=QUICK) as dag:
        DeuzSubmitOperator(task_id="submit", **job(tmp_path / "o.parquet", source=rows(10), canary=3))
    run_dag(dag).succeeded()
    assert [batch.size for batch in sim.batches] == [3, 7]


def test_three_tasks_fall_back_to_direct_calls(run_dag, sim, tmp_path):
    sim.stick(0.6)
    output = tmp_path / "out.parquet"
    run_dag(three_tasks(job(output, source=rows(10), fallback_at=timedelta(seconds=2)))).succeeded()
    assert sorted(column(output, "llm_tier")) == ["batch"] * 6 + ["standard"] * 4
    assert sum(column(output, "llm_cost_usd")) == pytest.approx(sim.bill)
    assert sum(request.billed for request in sim.requests) == 10


def test_a_timeout_fails_or_skips_the_sensor_and_cancels_nothing(run_dag, sim, tmp_path):
    sim.stick()
    with new_dag(default_args={"retries": 2, "retry_delay": timedelta(0), "timeout": 0.2}) as dag:
        run = DeuzSubmitOperator(task_id="submit", **job(tmp_path / "o.parquet"), **QUICK).output
        DeuzBatchSensor(task_id="hard", run=run)
        DeuzBatchSensor(task_id="soft", run=run, soft_fail=True)
        DeuzBatchSensor(task_id="soft_poke", run=run, soft_fail=True, deferrable=False, poke_interval=0.1)
    outcome = run_dag(dag)
    assert outcome.states == {"submit": "success", "hard": "failed", "soft": "skipped", "soft_poke": "skipped"}
    assert ["They go on" in error for error in outcome.errors["hard"]] == [True]
    assert calls(sim, "cancel") == []


def test_a_folder_that_the_next_worker_cannot_see_fails_even_a_soft_sensor(run_dag, sim, tmp_path):
    with new_dag(default_args={"retries": 2, "retry_delay": timedelta(0)}) as dag:
        options = job(tmp_path / "disk" / "o.parquet", on_success_callback=lambda _: shutil.rmtree(tmp_path / "disk"))
        run = DeuzSubmitOperator(task_id="submit", **options, **QUICK).output
        DeuzBatchSensor(task_id="wait", run=run, soft_fail=True)
        DeuzCollectOperator(task_id="collect", run=run)
    errors = run_dag(dag).errors
    for name in ("wait", "collect"):
        assert ["storage that all workers share" in error for error in errors[name]] == [True]
    assert len(sim.batches) == 1


def test_a_mapped_collect_task_finds_the_schema_of_its_own_submit_task(run_dag, tmp_path):
    with new_dag(default_args={**QUICK, "output_schema": Mood}) as dag:
        submit = DeuzSubmitOperator.partial(task_id="submit", model=MODEL, source=rows(1), prompt="{{ row.text }}")
        submitted = submit.expand_kwargs(
            [
                {"output_path": str(tmp_path / "mood.parquet")},
                {"output_path": str(tmp_path / "size.parquet"), "output_schema": Size},
            ]
        )
        DeuzCollectOperator.partial(task_id="collect").expand(run=submitted.output)
    run_dag(dag).succeeded()
    assert column(tmp_path / "mood.parquet", "mood")[0] in ("glad", "sad")
    assert isinstance(column(tmp_path / "size.parquet", "size")[0], int)


def test_the_three_tasks_work_in_a_mapped_group(run_dag, tmp_path):
    @task_group
    def part(path):
        run = DeuzSubmitOperator(task_id="submit", **job(path, output_schema=Mood)).output
        DeuzBatchSensor(task_id="wait", run=run) >> DeuzCollectOperator(task_id="collect", run=run)

    with new_dag(default_args=QUICK) as dag:
        part.expand(path=task(lambda: [str(tmp_path / "a.parquet"), str(tmp_path / "b.parquet")], task_id="paths")())
    run_dag(dag).succeeded()
    assert [len(column(tmp_path / f"{name}.parquet", "mood")) for name in "ab"] == [3, 3]


def test_collecting_in_another_dag_needs_the_schema(run_dag, tmp_path):
    with new_dag(default_args=QUICK) as dag:
        DeuzSubmitOperator(task_id="submit", **job(tmp_path / "o.parquet", output_schema=Mood))
    handle = run_dag(dag).succeeded().xcom("submit")
    with new_dag(default_args=QUICK) as dag:
        DeuzCollectOperator(task_id="without", run=handle)
        DeuzCollectOperator(task_id="given", run=handle, output_schema=Mood)
        DeuzCollectOperator(task_id="no_handle", run="o.parquet")
    outcome = run_dag(dag)
    assert "`output_schema` is not the one" in outcome.errors["without"][0]
    assert "run=submit.output" in outcome.errors["no_handle"][0]
    assert outcome.states["given"] == "success"
