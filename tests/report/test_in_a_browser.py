import random

import pytest

from tests.report.runs import DAY, HOSTILE_SHOWN, MODEL, Runs, page_of

pytestmark = pytest.mark.browser


def open_report(window, path, tmp_path):
    file = tmp_path / "report.html"
    file.write_text(page_of(path), encoding="utf-8")
    window.page.goto(file.as_uri())
    assert window.requests == [file.as_uri()]
    return window.page


@pytest.mark.parametrize(("kind", "charts"), [("running", 1), ("finished", 3), ("partly_failed", 3), ("empty", 0)])
def test_the_report_opens_cleanly_in_light_and_dark_and_on_a_phone(window, output, tmp_path, kind, charts):
    getattr(Runs(days_ago=0.03), kind)(output, 2000, budget_usd=2)
    page = open_report(window, output, tmp_path)

    assert page.locator("figure svg:visible").count() == charts
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        window.screenshot(f"report-{kind}-{scheme}")
    assert len(backgrounds) == 2
    page.set_viewport_size({"width": 390, "height": 800})
    window.screenshot(f"report-{kind}-phone")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert window.problems == []


def test_a_folder_of_nightly_outputs_opens_cleanly(window, tmp_path):
    runs, luck = Runs(days_ago=14), random.Random(1)
    for day in range(1, 15):
        runs.sim.batch_seconds = luck.randint(1200, 9000)
        model = MODEL if day < 9 else "openai:gpt-5-mini"
        runs.finished(tmp_path / f"labels/day={day:02}/part.parquet", luck.randint(200, 600), model=model, budget_usd=1)
        runs.clock.advance(DAY - runs.sim.batch_seconds)

    page = open_report(window, tmp_path / "labels", tmp_path)
    window.screenshot("report-folder")
    assert page.locator("#outputs tr").count() == 15
    assert window.problems == []


def test_a_script_in_a_label_or_an_error_is_shown_and_not_run(window, runs, output, tmp_path):
    runs.hostile(output)

    page = open_report(window, output, tmp_path)
    window.screenshot("report-hostile")
    assert HOSTILE_SHOWN in page.inner_text("#errors")
    assert HOSTILE_SHOWN in page.inner_text(".enum")
    assert window.problems == []
