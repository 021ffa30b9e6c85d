"""One seeded history of a table job. Run many: `python -m tests.table.engine.world 0 10000`."""

import sys

import pyarrow as pa
import pytest
from greenlet import getcurrent

from deuz_airflow.table.state.records import Claim
from deuz_airflow.testing import Answer
from tests.table.conftest import GUIDE
from tests.table.engine.stage import OUTPUT, Stage, play

ATTIC = "attic"


class World(Stage):
    def __init__(self, seed, folder, **settings):
        super().__init__(seed, folder, **settings)
        chance = self.random
        self.options["prompt"] = "{{ row.text }}"
        self.moves_files = chance.random() < 0.3
        # Equal rows are sent once, so they make a table large enough for max_shrink at no cost.
        self.copies = chance.choice([1, 1, 1, 100])
        self.texts = [f"ticket number {chance.randrange(12)}" for _ in range(chance.randint(1, 10))]
        self.is_thrifty = chance.random() < 0.25
        if self.is_thrifty:
            self.make_thrifty()
        self.tables.append(self.texts * self.copies)
        self.outputs, self.rows_in_place = [], 0

    def next_table(self):
        chance = self.random
        if chance.random() < 0.7:
            kept = [text for text in self.texts if chance.random() < 0.7]
            self.texts = kept + [f"ticket number {chance.randrange(20)}" for _ in range(chance.randrange(4))]
        is_shrunken = self.faults_left and chance.random() < 0.3
        return self.texts[: chance.randrange(3)] if is_shrunken else self.texts * self.copies

    def as_source(self, texts):
        # The position is in a list, since it would otherwise be taken for an id, and a row that moves for a new one.
        positions = pa.array([[n] for n in range(len(texts))], pa.list_(pa.int64()))
        return pa.table({"n": positions, "text": pa.array(texts, pa.string())})

    def most_requests(self, texts):
        return len(set(texts))

    def make_thrifty(self):
        """Enough rows to learn from, a guide to cache, and a budget that calls for a cap below some answers."""
        chance = self.random
        self.texts = [f"ticket number {n}" for n in chance.sample(range(60), chance.randint(20, 40))]
        self.sim.queue_tokens, self.sim.cache_hit_rate, self.copies = None, chance.choice([0, 0.6, 1]), 1
        self.shared_cap = chance.uniform(150, 500) * self.row_hold
        self.options |= {
            "instructions": GUIDE[:4400],
            "max_output_tokens": 2000,
            "batch_size": chance.choice([None, 12]),
            "budget_usd": chance.uniform(60, 300) * self.row_hold,
        }

    def answer(self, request):
        if failure := self.passing_failure(request):
            return failure
        tokens = 600 if self.is_thrifty and int(request.prompt.split()[-1]) % 12 == 0 else 40
        if tokens > (cap := request.settings.max_output_tokens):
            return Answer("the ans", outcome="truncated", output_tokens=cap)
        return Answer(f"the answer to {request.prompt}", output_tokens=tokens)

    def on_published(self):
        texts = self.read_output()["text"]
        assert texts in self.tables, "a published output is not one of the tables"
        is_guarded = self.rows_in_place >= 100 and getcurrent().options.get("max_shrink") != 1 and not self.moves_files
        assert not is_guarded or 10 * len(texts) >= self.rows_in_place, "a shrunken extract replaced the output"
        self.rows_in_place = len(texts)
        self.outputs.append(self.files[OUTPUT])
        self.files[f"{ATTIC}/{len(self.outputs)}.parquet"] = self.files[OUTPUT]

    def move_files(self):
        if self.outputs and self.moves_files:
            kind = self.random.choice(["moved output", "restored output"])
            self.seen[kind] += 1
            self.files[OUTPUT] = self.random.choice(self.outputs)
            if kind == "moved output":
                del self.files[OUTPUT]

    def play(self):
        self.start_worker("retry")
        self.run_workers()
        for _ in range(self.random.choice([0, 1, 3])):
            self.faults_left = max(self.faults_left, 1)
            self.move_files()
            self.start_worker("next run")
            self.run_workers()
        self.check_budgets()

        outcome = self.finish()
        if "would be bought again" in str(outcome):
            self.options["reuse_from"] = f"watched://{ATTIC}"
            last = self.add_worker()
            self.run_workers()
            outcome = last.outcome
        self.check_bill(outcome)
        if self.state_backup:
            self.check_bill(self.run_on_restored_state())
        if self.random.random() < 0.3:
            self.change_the_job()
        self.seen["direct"] += any(request.tier == "standard" for request in self.sim.requests)
        self.seen["cut short"] += any(request.outcome == "truncated" for request in self.sim.requests)
        self.seen["cached"] += any(request.cache_prefix for request in self.sim.requests)
        return self.seen

    def change_the_job(self):
        """Twice, among more faults. No row that every table since has had may be bought again."""
        chance, before, known = self.random, set(self.read_output()["text"]), len(self.tables) - 1
        requests, self.moves_files, self.faults_left = len(self.sim.requests), False, chance.randint(1, 4)
        self.options |= {"on_change": "keep", "fallback_at": None, "reuse_from": None}
        for instructions in ("A first change.", "A second change."):
            self.options["instructions"] = instructions
            self.start_worker("next run")
            self.run_workers()
        outcome = self.finish()
        assert not isinstance(outcome, BaseException), outcome
        rows, kept = self.read_output(), before.intersection(*self.tables[known:])
        assert (rows["text"], set(rows["llm_status"]) <= {"succeeded"}) == (self.tables[-1], True)
        billed = [request.prompt for request in self.sim.requests[requests:] if request.billed]
        assert kept.isdisjoint(billed), "a kept row was bought again"
        self.seen["kept under a changed job"] += bool(kept)

    def run_on_restored_state(self):
        """Last of all, since nothing can know of the unpublished answers that were paid for after the backup."""
        self.seen["restored state"] += 1
        for name in [name for name in self.files if "/_deuz/" in name]:
            del self.files[name]
        self.files.update(self.state_backup)
        # Results that a run has removed from the user's bucket have to be restored with its state.
        self.staged.update(self.removed_results)
        self.claim = Claim("dag.task", "the last run")
        last = self.add_worker()
        self.run_workers()
        return last.outcome

    def read_output(self):
        rows = self.published()
        assert rows["n"] == [[n] for n in range(len(rows["n"]))]
        for text, status, answer in zip(rows["text"], rows["llm_status"], rows["llm_text"], strict=True):
            assert status != "succeeded" or answer == f"the answer to {text}", "a row has another row's answer"
        return rows

    def check_bill(self, summary):
        assert not isinstance(summary, BaseException), summary
        rows = self.read_output()
        assert rows["text"] == self.tables[-1]
        assert set(rows["llm_status"]) <= {"succeeded"}
        last_bill, cut_short, lost = self.check_billed_once()
        if not lost:
            # An answer that was borrowed back from a moved output costs nothing here.
            own = {text for text, reused in zip(rows["text"], rows["llm_reused"], strict=True) if not reused}
            assert own == set(self.texts) or "reuse_from" in self.options
            owed = float(sum(last_bill[text].cost_usd for text in own))
            owed += float(sum(request.cost_usd for request in cut_short if request.prompt in own))
            assert sum(rows["llm_cost_usd"]) == pytest.approx(owed, abs=1e-12) == summary.cost_usd


if __name__ == "__main__":
    print(dict(sorted(play(World, range(int(sys.argv[1]), int(sys.argv[2]))).items())))
