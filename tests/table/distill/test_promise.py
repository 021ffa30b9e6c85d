from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deuz_airflow import Distill
from tests.real_server import banking77
from tests.support.topics import agreement_in, answering, as_lists, distilled, topics, varied
from tests.table.distill.conftest import SCHEMA, TABLE, assert_sound, local_rows

bound = pytest.importorskip("deuz_airflow.table.distill.bound")


@pytest.mark.parametrize("allowed", [4, 6])
@pytest.mark.parametrize("wrong", [range(16), range(0, 16, 2), range(7, 16), range(7)], ids=str)
def test_of_all_possible_samples_at_most_5_percent_break_the_promise(wrong, allowed):
    most, broken, samples = bound.Sample(16, 8).most_seen(allowed), 0, list(combinations(range(16), 8))
    for drawn in samples:
        end = [*(row for row in wrong if row in drawn), *[16] * 9][most]
        broken += sum(row < end and row not in drawn for row in wrong) > allowed
    assert most >= 0
    assert broken <= 0.05 * len(samples)


@pytest.mark.slow
def test_the_promise_holds_on_varied_tables(tmp_path):
    """`tox -e bench -- promise` runs 300 of them."""
    tables = [varied(seed) for seed in range(20) if seed % 4]
    runs = [distilled(table, tmp_path / f"{wish['seed']}.parquet", **wish) for table, wish in tables]
    assert sum(run.agreement < run.summary.agreement for run in runs) <= 1
    assert all(run.summary.bound >= run.summary.agreement and run.summary.rounds <= 6 for run in runs)
    assert sum(run.sent < 0.6 for run in runs) >= 4


@pytest.mark.parametrize("labels", [2, 5])
def test_with_random_labels_every_row_is_sent_and_the_summary_says_so(label, job, labels):
    summary = label(topics(2000, among=range(labels), noise=1))
    assert (len(job.billed), local_rows(job), summary.distill.rows_local) == (2000, 0, 0)
    assert any("sent every row" in warning for warning in summary.warnings)


def test_a_row_that_repeats_counts_as_often_as_it_occurs(label, job):
    odd = TABLE.slice(0, 1).set_column(2, "truth", pa.array(["topic 9"]))
    table = pa.concat_tables([TABLE.slice(1), *[odd] * 400])
    summary = label(table)
    assert_sound(job)
    assert summary.distill.rows == len(table)
    assert summary.distill.rows_local == local_rows(job) > 1000


def test_a_rare_label_is_found_although_the_promise_could_do_without_it(label, job):
    label(topics(4000, among=range(3), shares=[0.6, 0.385, 0.015], blur=1.2))
    found = [
        ours == "topic 2"
        for ours, truth in zip(*map(job.column, ("label", "truth")), strict=True)
        if truth == "topic 2"
    ]
    assert np.mean(found) >= 0.9
    assert local_rows(job) > 2400


def test_new_rows_from_topics_never_seen_keep_the_promise(label, job):
    label()
    new = topics(2000, seed=1, among=range(3, 10))
    summary = label(pa.concat_tables([TABLE, new]))
    assert summary.distill.rows == 2000
    assert agreement_in(pq.read_table(job.output).slice(2000)) >= 0.95
    assert summary.distill.rows_local > 500


def test_a_row_without_a_vector_goes_to_the_model(label, job):
    vectors = TABLE["embedding"].to_pylist()
    vectors[:40] = [None, [None] * 16, [float("nan")] * 16, [0.0] * 16, [1.0]] * 8
    label(TABLE.set_column(1, "embedding", pa.array(vectors)))
    assert "local" not in job.column("llm_tier")[:40]
    assert local_rows(job) > 1000


def test_vectors_that_say_nothing_cost_only_the_saving(label, job):
    label(TABLE.set_column(1, "embedding", as_lists(np.ones((2000, 4)))))
    assert_sound(job, agreement=1)


@pytest.mark.slow
@banking77.needs(banking77.TRAIN, banking77.TEST)
def test_a_yes_or_no_question_on_banking77_finds_its_few_yes_rows(job):
    rows = banking77.read(banking77.TRAIN) + banking77.read(banking77.TEST)
    yes = {row["text"] for row in rows if row["category"] == "terminate_account"}
    job.sim.answer = lambda request: {"leaves": request.prompt in yes}
    schema = {"type": "object", "properties": {"leaves": {"type": "boolean"}}, "required": ["leaves"]}
    summary = job.run(rows, output_schema=schema, distill=Distill())
    found = {row["text"] for row, leaves in zip(rows, job.column("leaves"), strict=True) if leaves}
    assert len(yes) < 0.02 * len(rows)
    assert len(found & yes) >= 0.9 * len(yes)
    assert summary.distill.share_local >= 0.8


def test_rows_that_an_interrupted_run_left_get_no_second_allowance(label, job):
    table, wish = topics(8000, 1, noise=0.15), Distill(features="embedding", max_rounds=3)
    job.sim.answer = answering(table)
    job.kill("create", "before", table, after_calls=2, output_schema=SCHEMA, distill=wish)
    summary = label(pa.concat_tables([table, topics(1, 99)]), distill=wish)
    assert summary.distill.rows_local == local_rows(job) > 0
    assert_sound(job)


def test_a_wrong_local_row_that_gains_copies_is_decided_anew(label, job):
    label(table := topics(2000, blur=1.2))
    wrong = np.flatnonzero(np.array(job.column("label")) != job.column("truth"))[0]
    label(pa.concat_tables([table, *[table.slice(wrong, 1)] * 1000]))
    assert_sound(job)
    assert job.column("llm_tier")[wrong] == "batch"


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (topics(2000, among=[0]), "the model gave only one answer"),
        (TABLE.set_column(1, "embedding", pa.nulls(2000, pa.list_(pa.float32()))), "too few rows have a vector"),
    ],
    ids=["one answer", "no vectors"],
)
def test_with_nothing_to_learn_the_summary_says_why(label, job, table, reason):
    assert any(reason in warning for warning in label(table).warnings)
    assert len(job.billed) == 2000
