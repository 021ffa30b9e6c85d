import json
from contextlib import contextmanager
from datetime import UTC, datetime

import httpx
import sqlalchemy as sa

from deuz_airflow import BatchRequest
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.testing import ManualClock

START = datetime(2027, 1, 2, 12, tzinfo=UTC).timestamp()
HOUR = 3600
DAY = 24 * HOUR
USD = 10**12
TOKEN = "t0ken"

RESPONSES = "openai:gpt-6-luna"
CHAT = "openai-chat:gpt-6-luna"
CLAUDE = "anthropic:claude-haiku-5-5"
GEMINI = "gemini:gemini-3.8-flash"
AZURE = "azure:nightly"
OPENROUTER = "openrouter:anthropic/claude-haiku-5.5:floor"
PROTOCOLS = [RESPONSES, CHAT, CLAUDE, GEMINI]
GROQ, MISTRAL = "groq:openai/gpt-oss-120b", "mistral:mistral-small-latest"
BEDROCK, VERTEX = "bedrock:us.anthropic.claude-haiku-5-5", "vertex:gemini-3.8-flash"
HOSTS = [*PROTOCOLS, AZURE, OPENROUTER, GROQ, MISTRAL]

PNG = b"\x89PNG\r\n\x1a\n\xfb\xff synthetic"
PDF = b"%PDF-1.4 << /Type /Page >> synthetic"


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

    sa.event.listen(sa.engine.Engine, event, note)
    try:
        yield seen
    finally:
        sa.event.remove(sa.engine.Engine, event, note)


def calls(sim, operation):
    return [call for call in sim.calls if call.operation == operation]


def canned(model, handler):
    """A gateway to a handler, for answers that the simulator does not give."""
    transport = httpx.MockTransport(handler)
    return Gateway(model, api_key="a-test-key", base_url="http://127.0.0.1:0", transport=transport, clock=ManualClock())


def all_replies(gateway, status, count, token=TOKEN):
    replies = [reply for block in gateway.replies(status, token, count, priced_at=START) for reply in block]
    return sorted(replies, key=lambda reply: reply.position)


def ended_batch(model):
    if model.startswith("anthropic"):
        return {"id": "b", "processing_status": "ended"}
    if model.startswith("gemini"):
        return {"name": "batches/b", "metadata": {"state": "BATCH_STATE_SUCCEEDED", "output": {"responsesFile": "f"}}}
    if model.startswith("mistral"):
        return {"id": "b", "status": "SUCCESS", "output_file": "f"}
    return {"id": "b", "status": "completed", "output_file_id": "f"}


def read_file(model, content, count):
    """The replies of an ended batch whose result file is `content`."""

    def handler(request):
        is_status = request.url.path.endswith("/b")
        return httpx.Response(200, content=json.dumps(ended_batch(model)) if is_status else content)

    gateway = canned(model, handler)
    return all_replies(gateway, gateway.status("b"), count)


def read_line(model, line):
    named = {"key" if model.startswith("gemini") else "custom_id": f"{TOKEN}-0", **line}
    [reply] = read_file(model, json.dumps(named) + "\n", 1)
    return reply
