from contextlib import contextmanager
from datetime import UTC, datetime

import sqlalchemy as sa

from deuz_airflow import BatchRequest

START = datetime(2027, 1, 2, 12, tzinfo=UTC).timestamp()
HOUR = 3600
DAY = 24 * HOUR
USD = 10**12

HAIKU = "anthropic:claude-haiku-5-5"
MODELS = [HAIKU, "openai:gpt-6-luna", "openai-chat:gpt-6-luna", "gemini:gemini-3.8-flash"]


def questions(count, **settings):
    return [BatchRequest(id=f"q{number}", prompt=f"Question {number}", **settings) for number in range(count)]


def in_dollars(balance):
    return balance.held.usd, balance.unknown.usd, balance.spent.usd


@contextmanager
def counting(event):
    """Collects one entry each time that any SQLAlchemy engine reports `event`."""
    seen = []

    def note(*_):
        seen.append(event)

    sa.event.listen(sa.Engine, event, note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.Engine, event, note)
