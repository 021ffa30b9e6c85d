import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from deuz_airflow import BatchError, BudgetError, Distill, compare_tables, estimate_table
from tests.support.topics import answering, topics
from tests.table.distill.conftest import OPTIONS, SCHEMA, TABLE, VECTORS, assert_sound, local_rows


@pytest.mark.parametrize("features", [None, "Embedding"])
def test_most_rows_are_answered_locally_for_nothing(label, job, features):
    job.sim.batch_seconds = 600
    summary = label(distill=Distill(features=features))
    assert_sound(job)
    local = [row for row in pq.read_table(job.output).to_pylist() if row["llm_tier"] == "local"]
    assert {(row["llm_cost_usd"], row["llm_input_tokens"], row["llm_output_tokens"]) for row in local} == {(0, 0, 0)}
    assert {row["llm_status"] for row in local} == {"succeeded"}
    figures = summary.distill
    assert figures.rows_local == len(local) == 2000 - len(job.billed) > 1200
    assert (summary.rows_sent, summary.rows_reused) == (len(job.billed), 0)
    assert figures.rounds == job.waves <= 6
    assert figures.saved_usd == pytest.approx(job.sim.bill / len(job.billed) * len(local), rel=0.02)
    assert sum(each.checked for each in figures.by_label) == figures.rows_checked
    assert "were answered locally" in str(summary)


def test_the_same_seed_sends_the_same_rows_and_another_does_not(label, job, tmp_path):
    sent = []
    for number, seed in enumerate((0, 0, 1)):
        earlier = len(job.sim.requests)
        label(output_path=tmp_path / f"{number}.parquet", distill=Distill(features="embedding", seed=seed))
        sent.append([request.prompt for request in job.sim.requests[earlier:]])
    assert sent[0] == sent[1] != sent[2]


def test_three_rounds_are_enough(label, job):
    job.sim.batch_seconds = 600
    label(topics(2000, blur=1.5), distill=Distill(features="embedding", max_rounds=3))
    assert job.waves == 3
    assert local_rows(job)


def test_several_fields_are_answered_only_in_combinations_that_the_model_gave(job):
    truth = dict(zip(*(TABLE[name].to_pylist() for name in ("text", "truth")), strict=True))
    job.sim.answer = lambda request: {"label": truth[request.prompt], "urgent": truth[request.prompt] < "topic 2"}
    fields = {**SCHEMA["properties"], "urgent": {"type": "boolean"}}
    job.run(TABLE, output_schema=SCHEMA | {"properties": fields, "required": [*fields]}, distill=VECTORS)
    assert job.column("urgent") == [each < "topic 2" for each in job.column("label")]
    assert local_rows(job) > 1200


@pytest.mark.parametrize("later", [{}, {"on_change": "keep"}, {"distill": Distill(agreement=0.9)}], ids=str)
def test_a_rerun_keeps_every_row(label, job, later):
    label(**later | {"distill": VECTORS})
    billed, tiers = job.billed, job.column("llm_tier")
    assert label(**later).rows_reused == 2000
    assert (job.billed, job.column("llm_tier")) == (billed, tiers)


@pytest.mark.parametrize("options", [{}, {"on_change": "keep"}], ids=str)
def test_a_later_run_without_distill_sends_the_local_rows_and_only_those(label, job, options):
    label(**options)
    label(distill=None, **options)
    assert (len(job.billed), local_rows(job)) == (2000, 0)
    assert_sound(job, agreement=1)


def test_a_higher_agreement_is_checked_anew(label, job):
    before = label(distill=Distill(features="embedding", agreement=0.9)).distill
    after = label(distill=Distill(features="embedding", agreement=0.98)).distill
    assert after.rows == before.rows_local > after.rows_local > 0
    assert_sound(job, agreement=0.98)


def test_a_night_at_a_lower_agreement_does_not_lower_what_was_shown(label, job):
    before = label().distill
    label(distill=Distill(features="embedding", agreement=0.8))
    after = label().distill
    assert (after.rows, after.rows_local_in_output) == (0, before.rows_local)


def test_a_moved_output_lends_the_models_answers(label, job, tmp_path):
    label()
    assert label(reuse_from=job.output.rename(tmp_path / "moved.parquet")).distill.rows_local
    assert_sound(job)


def test_a_comparison_names_the_output_that_has_local_answers(label, job, tmp_path):
    label()
    label(output_path=(plain := tmp_path / "plain.parquet"), distill=None)
    warnings = " ".join(compare_tables([job.output, plain], key="text").warnings)
    assert warnings.count("gave locally") == 1
    assert "direct calls" not in warnings


def test_a_later_nights_least_sure_rows_are_no_canary(label, job):
    label()
    junk = topics(70, seed=2).set_column(1, "embedding", pa.nulls(70, TABLE["embedding"].type))
    table = pa.concat_tables([TABLE, topics(2000, seed=1)])
    job.sim.answer = answering(table, otherwise="no label")
    assert job.run(pa.concat_tables([table, junk]), keep=["text"], **OPTIONS).failed == 70


def test_reuse_from_passes_local_answers_by(label, job, tmp_path):
    label()
    label(output_path=tmp_path / "other.parquet", reuse_from=job.output, distill=None)
    assert job.billed == sorted(TABLE["text"].to_pylist())


def test_the_next_night_needs_only_a_check_and_a_small_one_goes_to_the_model(label, job):
    label()
    table = pa.concat_tables([TABLE, topics(2000, seed=1)])
    night = label(table).distill
    assert (night.rows, night.rounds) == (2000, 1)
    assert night.rows_local >= 1700
    small = label(pa.concat_tables([table, topics(150, seed=2)])).distill
    assert (small.rows, small.rows_local, small.rounds) == (150, 0, 1)
    assert_sound(job)


@pytest.mark.parametrize(
    ("operation", "stage", "after_calls"),
    [("create", "after", 0), ("download", "after", 0), ("create", "before", 1), ("download", "before", 1)],
)
def test_a_kill_between_rounds_changes_nothing(label, job, tmp_path, operation, stage, after_calls):
    table = topics(2000, blur=1.2)
    job.sim.answer, job.sim.batch_seconds = answering(table), 600
    job.kill(operation, stage, table, after_calls=after_calls, **OPTIONS)
    label(table)
    assert_sound(job)
    label(table, output_path=(unbroken := tmp_path / "unbroken.parquet"))
    assert pq.read_table(unbroken)["llm_tier"].to_pylist() == job.column("llm_tier")


def test_a_budget_that_stops_a_round_loses_nothing_and_need_not_cover_the_table(label, job, tmp_path):
    table, options = topics(2000, blur=1.5), {"instructions": "Label it. " * 150, "max_output_tokens": 20}
    whole = label(table, distill=None, output_path=tmp_path / "whole.parquet", **options).spent_usd
    with pytest.raises(BudgetError):
        label(table, budget_usd=whole * 0.32, **options)
    assert 0 < job.sim.bill - whole <= whole * 0.32
    label(table, budget_usd=whole * 0.8, **options)
    sent = [request.prompt for request in job.sim.requests[2000:]]
    assert len(set(sent)) == len(sent) == 2000 - local_rows(job)
    assert sum(job.column("llm_cost_usd")) == pytest.approx(job.sim.bill - whole, abs=1e-12)


def test_the_first_round_is_the_canary(job):
    job.sim.answer = lambda _: "not JSON"
    with pytest.raises(BatchError, match="does not fit the schema"):
        job.run(TABLE, **OPTIONS)
    assert len(job.billed) == 300


def test_the_estimate_gives_a_range_that_holds_the_run(label, job):
    estimate = estimate_table(TABLE, model=job.model, prompt="{{ row.text }}", **OPTIONS)
    label()
    assert 0 < estimate.least_rows_to_send <= len(job.billed) < estimate.rows_to_send == 2000
    assert re.search(r"Between \d+ and 2,000 of 2,000 rows .* about \$.* to \$", str(estimate))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_schema": None}, "needs an output_schema"),
        ({"output_schema": SCHEMA | {"properties": {"label": {"type": "string"}}}}, "field 'label'"),
        ({"output_schema": SCHEMA | {"properties": {"label": {"type": "array", "items": {"enum": ["a"]}}}}}, "field"),
        ({"distill": Distill(features="text")}, "needs lists of numbers"),
        ({"distill": Distill(features="embeding")}, "embeding"),
        ({"distill": {"agreement": 95}}, "agreement"),
        ({"group_by": "truth"}, "single rows of text"),
    ],
)
def test_what_cannot_be_distilled_is_refused_before_anything_is_sent(label, job, options, reason):
    with pytest.raises(BatchError, match=reason):
        label(**options)
    assert not job.sim.requests
