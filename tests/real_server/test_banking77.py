"""Real customer messages through each route to the model, and into Parquet. Run with -rP to see the figures."""

import random
import re
from collections import Counter
from typing import Literal

import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from deuz_airflow import run_table
from tests.real_server import banking77

pytestmark = [pytest.mark.real_server, banking77.needs(banking77.TEST)]

# Four of the 77 intents keep the prompt short, and give so small a model a chance.
TOPICS = {"request_refund": "refund", "exchange_rate": "exchange", "age_limit": "age", "change_pin": "pin"}
QUESTION = "Topics: refund, exchange, age, pin.\nName the topic of this message: {{ row.text }}"
NAMED_TOPIC = re.compile(rf"\b({'|'.join(TOPICS.values())})", re.IGNORECASE)


class Label(BaseModel):
    topic: Literal["refund", "exchange", "age", "pin"]


@pytest.fixture
def label(routes, tmp_path):
    """Runs 50 rows through a route, checks what holds on every route, and returns the output's rows."""
    messages = random.Random(0).sample([row for row in banking77.read(banking77.TEST) if row["category"] in TOPICS], 50)

    def label(route, **options):
        output = tmp_path / f"{route}.parquet"
        summary = run_table(messages, output, prompt=QUESTION, **routes[route] | {"max_output_tokens": 32} | options)
        rows = pq.read_table(output).to_pylist()
        assert [{"text": row["text"], "category": row["category"]} for row in rows] == messages
        assert {(row["llm_tier"], row["llm_attempts"]) for row in rows} == {(routes[route].get("tier", "batch"), 1)}
        assert all(row["llm_text"] and 0 < row["llm_output_tokens"] <= 32 for row in rows)
        assert summary.input_tokens == sum(row["llm_input_tokens"] for row in rows)
        return rows

    return label


def report(route, rows, guesses):
    right = sum(guess == TOPICS[row["category"]] for row, guess in zip(rows, guesses, strict=True))
    print(f"{route}: {dict(Counter(row['llm_status'] for row in rows))}, {right} of {len(rows)} right")


def first_topic(text):
    named = NAMED_TOPIC.search(text)
    return named and named[1].lower()


def test_both_batch_apis_give_each_row_the_answer_that_a_direct_call_does(routes, label):
    outputs = {route: label(route, stop_sequences=[".", "\n"], max_failed_fraction=0.3) for route in routes}
    for route, rows in outputs.items():
        report(route, rows, [first_topic(row["llm_text"]) for row in rows])
        assert {row["llm_status"] for row in rows} <= {"succeeded", "truncated"}
        pairs = list(zip(rows, outputs["llama"], strict=True))
        assert all(row["llm_input_tokens"] == direct["llm_input_tokens"] for row, direct in pairs)
        # Even at temperature 0, what llama.cpp has cached can tip a close choice.
        assert sum(row["llm_text"] == direct["llm_text"] for row, direct in pairs) >= 35


@pytest.mark.parametrize("route", ["ogx-openai", "llama"])
def test_an_enforced_schema_fills_a_typed_column(label, route):
    rows = label(route, output_schema=Label)
    report(f"{route} with a schema", rows, [row["topic"] for row in rows])
    assert all(row["llm_validated"] == (row["topic"] in TOPICS.values()) for row in rows)
