"""Synthetic runs in each state, made by the real engine under a clock that the simulator shares."""

import random
import time
from contextlib import suppress
from typing import Literal

import pytest
from pydantic import BaseModel

from deuz_airflow import BatchError, run_table
from deuz_airflow.cli import tickets
from deuz_airflow.report.loading import load_report
from deuz_airflow.report.page import render
from deuz_airflow.table.environment import Environment
from deuz_airflow.testing import Answer, ManualClock, Simulator

MODEL = "anthropic:claude-haiku-5-5"
DAY = 86_400
HOSTILE = "<script>alert(1)</script>[bold red]x[/]\x1b[2J\x9b\u202e"
HOSTILE_SHOWN = "<script>alert(1)</script>[bold red]x[/]\\x1b[2J\\x9b\\u202e"


class Ticket(BaseModel):
    label: Literal["billing", "bug", "account", "other"]
    confidence: float


def answering(failing=0.0):
    """Answers of varied length, of which a share fail."""

    def answer(request):
        luck = random.Random(request.prompt)
        if luck.random() < failing:
            too_long = Answer(outcome="errored", status_code=400, error="prompt is too long: 204,112 tokens > 200,000")
            return luck.choice([too_long, too_long, Answer(outcome="refused"), Answer({"label": "spam"})])
        sizes = {"input_tokens": int(luck.lognormvariate(6.6, 0.35)), "output_tokens": int(luck.gammavariate(6, 30))}
        return Answer(tickets.answer(request), **sizes)

    return answer


class Runs:
    def __init__(self, days_ago=1):
        self.clock = ManualClock(time.time() - days_ago * DAY)
        self.sim = Simulator(answer=answering(), clock=self.clock, batch_seconds=600)

    def finished(self, output, rows=40, **options):
        source = tickets.make_tickets(rows) if isinstance(rows, int) else rows
        job = {"model": MODEL, "prompt": "{{ row.subject }}\n{{ row.body }}", "output_schema": Ticket} | options
        wiring = {"api_key": self.sim.api_key, "base_url": self.sim.url, "transport": self.sim.transport}
        return run_table(source, output, max_output_tokens=1024, clock=self.clock, **wiring, **job)

    def running(self, output, rows=40, **options):
        """Interrupted with a quarter of its requests collected, and the others at the provider."""
        before = len(self.sim.batches)

        def stick_all_but_the_first(progress):
            if len(self.sim.batches) == before + 1 and progress.phase == "Sending":
                self.sim.stick(times=None)
            if progress.spent_usd:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            self.finished(output, rows, batch_size=rows // 4, on_progress=stick_all_but_the_first, **options)

    def partly_failed(self, output, rows=40, **options):
        self.sim.answer = answering(failing=0.3)
        with pytest.raises(BatchError, match="max_failed_fraction"):
            self.finished(output, rows, **options)
        self.sim.answer = answering()

    def empty(self, output, rows=0, **options):
        return self.finished(output, [], **options)

    def hostile(self, output):
        """With markup and escape codes in a label, a field's name and an error."""
        schema = {"type": "object", "properties": {"<i>label": {"enum": [HOSTILE, "plain"]}}, "required": ["<i>label"]}
        failure = Answer(outcome="errored", status_code=400, error=HOSTILE)
        self.sim.answer = lambda request: failure if "Locked" in request.prompt else {"<i>label": HOSTILE}
        self.finished(output, output_schema=schema, max_failed_fraction=1)


def load(path):
    return load_report(Environment().locate(path))


def page_of(path):
    place = Environment().locate(path)
    return render(load_report(place), title=place.name, subtitle=place.url)
