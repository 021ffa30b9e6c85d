import pytest

from deuz_airflow import compare_tables
from tests.compare.conftest import schema_of
from tests.real_server import banking77

RUNS = ["run_a", "run_b", "run_c"]


@banking77.needs(banking77.RECORDED)
def test_three_recorded_runs_compare_as_scikit_learn_has_them(output):
    from scipy.stats import binomtest
    from sklearn.metrics import precision_recall_fscore_support

    recorded = banking77.read(banking77.RECORDED)
    gold = [row["category"] for row in recorded]
    labels = sorted(set(gold))
    rows = [{"id": n, "text": f"{n}: {row['text']}", "category": row["category"]} for n, row in enumerate(recorded)]
    schema = schema_of(intent={"type": "string", "enum": labels})
    runs = [output(run, rows, [{"intent": row[run]} for row in recorded], schema) for run in RUNS]

    comparison = compare_tables(runs, key="id", expected={"intent": "category"})

    scores = [comparison.outputs[run].scores["intent"] for run in RUNS]
    assert [(score.right, score.rows) for score in scores] == [(2558, 3080), (2286, 3080), (2315, 3080)]
    for run, score in zip(RUNS, scores, strict=True):
        theirs = precision_recall_fscore_support(gold, [row[run] for row in recorded], labels=labels, zero_division=0)
        ours = {each.label: (each.precision or 0, each.recall, each.f1, each.rows) for each in score.labels}
        assert ours == {
            label: pytest.approx(figures) for label, figures in zip(labels, zip(*theirs, strict=True), strict=True)
        }
        assert score.interval == pytest.approx(tuple(binomtest(score.right, 3080).proportion_ci(method="wilson")))
    for pair in comparison.pairs:
        exact = binomtest(pair.only_first_right, pair.only_first_right + pair.only_second_right)
        assert pair.p_value == pytest.approx(exact.pvalue, rel=1e-6, abs=0)
    assert [pair.better for pair in comparison.pairs] == ["run_a", "run_a", None]
    assert len(comparison.fields["intent"].differing_rows) == 100
