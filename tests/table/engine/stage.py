"""What every seeded history has: workers, a provider and a store, with faults drawn at random.

Workers are greenlets that can be paused or killed at any storage or HTTP call. The verdict comes from the simulator's
own bill, never from the engine's records.
"""

import io
import json
import logging
import random
import tempfile
import threading
from collections import Counter

import pyarrow.parquet as pq
from greenlet import getcurrent

from deuz_airflow import BatchError, Limit, SharedBudget, SqlBudgetStore
from deuz_airflow.table.state.records import Claim
from deuz_airflow.testing import Answer, Simulator
from tests.support.buckets import buckets_for, staging_for
from tests.support.watched_store import watch_store
from tests.table.engine.workers import Killed, SharedClock, Worker

MODELS = ["openai:gpt-6-luna", "openai-chat:gpt-6-luna", "anthropic:claude-haiku-5-5", "gemini:gemini-3.8-flash"]
MODELS += ["groq:openai/gpt-oss-20b", "mistral:mistral-small-latest"]
MODELS += ["bedrock:us.anthropic.claude-haiku-5-5", "vertex:gemini-3.8-flash"]
OUTPUT = "lake/labels.parquet"
START = 1_798_848_000
MOST_CALLS = 20_000
CONCURRENCY = 2
SKEWS = [0, 0, 3 * 3600, -3 * 3600, 40 * 86_400, -40 * 86_400]
STOPS = {"has taken over": "taken over", "does not fit": "budget", "deuz resolve": "bad downloads"}
STOPS |= {"would be bought again": "missing output", "max_shrink": "shrunken extract"}


class Stage:
    """A subclass has the job: `answer`, `next_table`, `as_source`, `most_requests`, `on_published` and `play`."""

    def __init__(self, seed, folder, *, forget_intents=False):
        self.random = chance = random.Random(seed)
        self.forget_intents = forget_intents
        self.clock = SharedClock(START)
        self.model = MODELS[seed % len(MODELS)]
        self.sim = Simulator(
            answer=self.answer,
            clock=self.clock,
            seed=seed,
            batch_seconds=chance.choice([0, 900, 3000]),
            listing_delay=chance.choice([0, 0, 800]),
            listing_order=chance.choice(["newest", "shuffled"]),
            cancelling_seconds=chance.choice([0, 900]),
            queue_tokens=chance.choice([None, None, 40]),
            queue_requests=chance.choice([None, None, 8]),
            on_call=self.on_http_call,
        )
        self.files = watch_store(self.on_storage_call, self.is_listed)
        self.row_hold = 0.0004 if "gemini" in self.model else 0.00003
        self.options = {
            "output_path": f"watched://{OUTPUT}",
            "model": self.model,
            "max_output_tokens": 100,
            "batch_size": chance.choice([None, 3, 6]),
            "budget_usd": chance.choice([None, None, chance.uniform(2, 10) * self.row_hold]),
            "fallback_at": chance.choice([None, None, None, "PT20M"]),
            "max_concurrency": CONCURRENCY,
            "max_attempts": 10,
            "poll_interval": 600,
        }
        self.ledger = f"sqlite:///{folder}/{seed}.db" if chance.random() < 0.1 else None
        self.shared_cap = chance.uniform(8, 40) * self.row_hold
        self.skews = chance.choice([[0], SKEWS])
        self.options["canary"] = chance.choice(["auto", "auto", 2])
        self.tables, self.moves_files, self.state_backup = [], False, None
        self.claim = Claim("dag.task", "run-0", "0")
        self.scheduler, self.thread = getcurrent(), threading.current_thread()
        self.fault_rate = chance.choice([0.01, 0.03, 0.08])
        self.faults_left = chance.randint(1, 8)
        self.workers = []
        self.calls = 0
        self.direct_losses = 0
        self.run_of_batch = {}
        self.destroyed = []
        self.seen = Counter()
        self.removed_results = {}
        if staging := staging_for(self.model):
            self.sim.least_records = chance.choice([1, 3]) if "bedrock" in self.model else 1
            self.options |= staging | {"capabilities": {"least_batch_requests": self.sim.least_records}}

    def on_bucket_call(self, operation, path, stage):
        if (operation, stage) == ("delete", "before") and path in self.staged:
            self.removed_results[path] = self.staged[path]
        self.maybe_interrupt(longest_stall=4000)

    def move_files(self):
        """What someone does to the output between two tries."""

    def passing_failure(self, request):
        if self.faults_left and request.tier == "batch" and self.random.random() < 0.1:
            return Answer(outcome=self.random.choice(["errored", "expired"]), status_code=500)
        return None

    def is_listed(self, _):
        return not self.faults_left or threading.current_thread() is not self.thread or self.random.random() < 0.9

    def on_storage_call(self, operation, path, stage):
        # `reuse_from` reads on threads of its own, where a seed cannot fix the order of events.
        if threading.current_thread() is not self.thread:
            return
        if (operation, stage) == ("copy", "after"):
            self.on_published()
        if self.faults_left and self.random.random() < 0.03:
            self.state_backup = {name: content for name, content in self.files.items() if "/_deuz/" in name}
        self.maybe_interrupt(longest_stall=4000)

    def on_http_call(self, call, stage):
        # Direct calls run on threads of their own too.
        if threading.current_thread() is not self.thread:
            return
        getcurrent().has_spent_or_cancelled |= call.operation in ("create", "cancel")
        if (call.operation, stage) == ("create", "after"):
            for batch in self.sim.batches:
                self.run_of_batch.setdefault(batch.id, getcurrent().claim.run_id)
        if stage == "after":
            looked_at = self.batches_in(call) if call.operation == "status" else []
            getcurrent().last_seen_open = [batch for batch in looked_at if not batch.ended]
        # A create call that takes longer than the grace period to arrive is a stated limit of the promise.
        self.maybe_interrupt(longest_stall=50 if (call.operation, stage) == ("create", "before") else 4000)
        if (call.operation, stage) == ("cancel", "before") and self.model.startswith("gemini"):
            # So is a Gemini batch that ends between the look and the cancel that follows it, and loses its results.
            hit = [batch for batch in self.batches_in(call) if batch.ended and batch in getcurrent().last_seen_open]
            self.destroyed += hit
            self.seen["ended between look and cancel"] += len(hit)
        if stage == "before" and self.faults_left and self.random.random() < 3 * self.fault_rate:
            self.faults_left -= 1
            self.break_call(call.operation)

    def batches_in(self, call):
        return [batch for batch in self.sim.batches if batch.id in call.path]

    def break_call(self, operation):
        chance = self.random
        self.seen[f"failed {operation}"] += 1
        times = chance.choice([1, 4, 100])
        if operation == "download" and chance.random() < 0.4:
            where = chance.choice(["mid-line", "line-end"])
            self.sim.cut_download(where, content_length=chance.random() < 0.5, times=times)
        elif operation in ("download", "list", "status") and chance.random() < 0.5:
            self.seen[f"garbled {operation}"] += 1
            self.sim.garble(operation, chance.choice(["html", "empty", "json-error"]), times=times)
        elif chance.random() < 0.3:
            self.sim.fail(operation, status=429, times=chance.choice([1, 8]))
        else:
            times = 1 if operation == "create" else chance.choice([1, 8])
            self.sim.fail(operation, times=times, after_effect=chance.random() < 0.7, drop=chance.random() < 0.5)
        if operation == "create":
            self.sim.add_foreign_batch(self.model, self.options["batch_size"] or self.most_requests(self.tables[-1]))

    def maybe_interrupt(self, longest_stall):
        worker, chance = getcurrent(), self.random
        if worker.killed:
            raise Killed
        self.calls += 1
        assert self.calls < MOST_CALLS, "the run does not end"
        if self.faults_left and chance.random() < self.fault_rate:
            self.faults_left -= 1
            self.direct_losses += max(map(self.most_requests, self.tables))
            kind = chance.choice(["kill", "kill", "stall", "rival"])
            self.seen[kind] += 1
            if chance.random() < 0.5:
                self.move_files()
            if kind != "stall" or chance.random() < 0.5:
                self.start_worker()
            if kind == "kill":
                self.kill()
            self.clock.sleep(chance.uniform(0, longest_stall) if kind == "stall" else 0)
        elif len(self.workers) > 1 and chance.random() < 0.3:
            self.clock.sleep(0)

    def kill(self):
        getcurrent().killed = True
        self.forget_last_intent()
        raise Killed

    def forget_last_intent(self):
        last = max((name for name in self.files if "/journal/" in name), default=None)
        if self.forget_intents and last and json.loads(self.files[last]).get("batch", {}).get("phase") == "intent":
            del self.files[last]

    def start_worker(self, kind=None):
        chance = self.random
        kind = kind or chance.choice(["retry", "retry", "retry", "clear", "next run"])
        self.seen[kind] += 1
        if kind != "retry":
            number = str(len(self.tables))
            self.claim = Claim("dag.task", f"run-{number}" if kind == "next run" else self.claim.run_id, number)
            self.tables.append(self.next_table())
        return self.add_worker()

    def add_worker(self):
        skew = self.random.choice(self.skews)
        self.seen["skewed clock"] += skew != 0
        shared = self.ledger and SharedBudget(self.ledger, {"team": Limit(usd=self.shared_cap)})
        worker = Worker(
            self, self.claim, self.as_source(self.tables[-1]), self.options | {"shared_budget": shared}, skew
        )
        worker.parent = self.scheduler
        self.workers.append(worker)
        return worker

    def run_workers(self):
        while self.workers:
            self.clock.advance(min(worker.wakes_at for worker in self.workers) - self.clock.now())
            worker = self.random.choice([each for each in self.workers if each.wakes_at <= self.clock.now() + 1e-3])
            worker.switch()
            if worker.dead:
                self.workers.remove(worker)
                self.check_outcome(worker)

    def check_outcome(self, worker):
        if isinstance(outcome := worker.outcome, BatchError):
            reason = next((reason for words, reason in STOPS.items() if words in str(outcome)), None)
            self.seen[f"stopped: {reason or outcome.kind}"] += 1
            assert reason or (outcome.retryable and outcome.kind != "timeout"), outcome
            assert reason != "missing output" or self.moves_files, outcome
            assert reason not in ("missing output", "shrunken extract") or not worker.has_spent_or_cancelled

    def check_budgets(self):
        if self.ledger:
            assert self.sim.bill <= self.shared_cap, "the shared budget was passed"
        spent = Counter()
        for batch in self.sim.batches:
            spent[self.run_of_batch[batch.id]] += float(batch.cost_usd)
        if self.claim.run_id == "run-0":
            spent["run-0"] = self.sim.bill
        cap = self.options["budget_usd"]
        assert cap is None or max(spent.values(), default=0) <= cap, "a run's budget was passed"

    def finish(self):
        """With no more faults, and no limit on spending."""
        self.faults_left = 0
        self.sim.heal()
        self.options |= {"budget_usd": None, "max_shrink": 1}
        self.shared_cap = 1000
        last = self.start_worker("clear")
        self.run_workers()
        return last.outcome

    def published(self):
        return pq.read_table(io.BytesIO(self.files[OUTPUT]), use_threads=False).to_pydict()

    def check_billed_once(self):
        """Gives the request that counts for each prompt, those that were cut short, and those that were lost."""
        assert all(batch.ended for batch in self.sim.batches), "a batch was left open"

        excused = {id(request) for batch in self.destroyed for request in batch.requests}
        billed = [request for request in self.sim.requests if request.billed and id(request) not in excused]
        cut_short = [request for request in billed if request.outcome == "truncated"]
        assert max(Counter(each.prompt for each in cut_short).values(), default=0) <= 2, (
            "a request was cut short thrice"
        )
        billed = [request for request in billed if request.outcome != "truncated"]
        # A direct call that was given up for lost can still reach the provider after the batch that replaced it.
        last_bill = {request.prompt: request for request in sorted(billed, key=lambda each: each.tier == "batch")}
        # Only a direct call that was in flight when its worker died or stalled may be paid for again.
        lost = [request for request in billed if last_bill[request.prompt] is not request]
        assert all(request.tier == "standard" for request in lost), "a request was billed twice"
        assert len(lost) <= self.direct_losses, "more direct calls were lost than were in flight"
        if self.ledger:
            for team in SqlBudgetStore(self.ledger).scopes():
                assert team.held.pico == 0, "a hold outlived its batch"
                assert team.spent.usd - 1e-12 <= self.sim.bill <= team.spent.usd + team.unknown.usd + 1e-12
                is_direct = any(request.tier == "standard" for request in self.sim.requests)
                assert is_direct or self.options["fallback_at"] or team.spent.usd == self.sim.bill
        cancelled = {call.path for call in self.sim.calls if call.operation == "cancel"}
        assert all(any(batch.id in path for batch in self.sim.batches) for path in cancelled)
        assert len(self.tables) > 2 or self.options["fallback_at"] or not cancelled, "a batch was cancelled needlessly"
        return last_bill, cut_short, lost


def play(world, seeds, **settings):
    """Play each seed, and count what happened in all of them."""
    seen = Counter()
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            for seed in seeds:
                try:
                    stage = world(seed, folder, **settings)
                    with buckets_for(stage.sim, stage.on_bucket_call) as stage.staged:
                        seen += stage.play()
                except Exception as error:
                    error.add_note(f"seed {seed}")
                    raise
    finally:
        logging.disable(logging.NOTSET)
        watch_store()
    return seen
