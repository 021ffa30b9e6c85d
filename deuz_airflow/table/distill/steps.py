"""What to do once a round is over: send rows to learn from, send rows to check on, or answer rows locally."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from deuz_airflow.table.distill.answers import NONE, ModelAnswers
from deuz_airflow.table.distill.bound import Sample
from deuz_airflow.table.distill.ranking import MOST_EXAMPLES, Ranking
from deuz_airflow.table.distill.sizes import FEWEST_EXAMPLES, check_size, fewest_sent, first_sample
from deuz_airflow.table.distill_types import Distill, DistillSummary, LabelAgreement
from deuz_airflow.table.state.packing import Indices, pack, unpack
from deuz_airflow.table.state.records import Distilled
from deuz_airflow.table.state.snapshot import Snapshot

_RANKED_WHILE_LEARNING = 50_000
_SMALLEST_ROUND = 100
_LEAST_CHECKED = 20
_LEAST_LOCAL_AGREEMENT = 0.75
"""Without these two, a classifier that only guesses could answer as many rows as may be wrong."""
_LABELS_SHOWN = 100
_NO_ROWS = np.empty(0, np.int32)


class Step(NamedTuple):
    progress: Distilled
    send: Indices | None
    """None for all that are not answered locally, which ends the distilling."""
    local: Indices = _NO_ROWS
    local_answers: np.ndarray = _NO_ROWS
    why_none: str | None = None


class Steps:
    """`pool` has the leading rows that have not been sent, and `weights` how many rows each stands for."""

    def __init__(
        self,
        progress: Distilled,
        pool: Indices,
        weights: np.ndarray,
        answers: ModelAnswers,
        snapshot: Snapshot,
        wish: Distill,
    ) -> None:
        self._progress, self._pool, self._weights = progress, pool, weights
        self._answers, self._snapshot, self._wish = answers, snapshot, wish
        self._random = np.random.default_rng([wish.seed, progress.rounds, int(snapshot.plan.digest, 16)])
        self._allowed = math.floor(round((1 - wish.agreement) * progress.rows, 6))

    def next(self) -> Step:
        progress, pool = self._progress, self._pool
        if progress.checked:
            return self._settle(unpack(progress.checked))
        examples = int((self._answers.given != NONE).sum())
        if not len(pool) or (not progress.rounds and fewest_sent(self._wish, len(pool), examples) == len(pool)):
            return self._send_all("they were too few for a check to pay")
        # The last two rounds are the check and the rest.
        rounds_left = self._wish.max_rounds - 2 - progress.rounds
        ranked = self._draw(_RANKED_WHILE_LEARNING)
        ranking = self._rank(ranked) if progress.rounds or examples >= FEWEST_EXAMPLES else None
        if ranking is None:
            size = first_sample(len(pool)) << progress.rounds
            if not rounds_left or size >= len(pool) or self._lacks_features():
                return self._nothing_to_learn()
            return self._send(self._draw(size), is_random=True)
        return self._learn_or_check(ranking, rounds_left, examples)

    def _learn_or_check(self, ranking: Ranking, rounds_left: int, examples: int) -> Step:
        pool, scale = self._pool, len(self._pool) / len(ranking.rows)
        sample = Sample(int(self._weights[pool].sum()), check_size(self._wish, len(pool)))
        tolerated = sample.most_seen(self._allowed) / sample.size * sample.among
        safe = int(np.searchsorted(ranking.risk[: ranking.eligible].cumsum() * scale, tolerated))
        unsafe = len(ranking.rows) - safe
        # These rows would go in the end anyway, and each that goes first may make several others safe. The share is
        # small, since what a round sends too many is wasted, and what it sends too few is made up after the check.
        size = min(int(unsafe * scale / (rounds_left + 3)), unsafe, 2 * examples, self._room(rounds_left))
        is_hopeless = safe * scale < sample.size
        if (
            rounds_left
            and len(pool) > _SMALLEST_ROUND
            and size >= _SMALLEST_ROUND // 2
            and not (is_hopeless and self._progress.rounds > 1)
        ):
            return self._send(ranking.rows[-max(size, _SMALLEST_ROUND) :])
        if is_hopeless or sample.size == len(pool):
            return self._send_all("the classifier was sure of too few")
        drawn = self._random.choice(sample.among, sample.size, replace=False)
        checked = np.sort(pool[np.searchsorted(self._weights[pool].cumsum(), drawn, side="right")])
        return self._send(checked, checked=pack(checked))

    def _room(self, rounds_left: int) -> int:
        """So that no round of a large table brings more examples than can be learned from."""
        return max(0, MOST_EXAMPLES - len(unpack(self._progress.sent))) // max(1, rounds_left)

    def _settle(self, checked: Indices) -> Step:
        among = np.union1d(self._pool, checked).astype(np.int32)
        if (ranking := self._rank(among)) is None:
            return self._nothing_to_learn()
        sample, places = Sample(int(self._weights[among].sum()), len(checked)), np.empty(len(self._weights), np.int32)
        places[ranking.rows] = np.arange(len(among))
        at, given = places[checked], self._answers.given[checked]
        # A row for which the model had no usable answer counts against the classifier too.
        is_wrong = ranking.answer[at] != given
        most = sample.most_seen(self._allowed)
        end = min([ranking.eligible, *np.sort(at[is_wrong])[most : most + 1]]) if most >= 0 else 0
        seen, tried = int((is_wrong & (at < end)).sum()), int((at < end).sum())
        is_local = ~np.isin(ranking.rows[:end], checked)
        if tried < _LEAST_CHECKED or seen > (1 - _LEAST_LOCAL_AGREEMENT) * tried or not is_local.any():
            return self._send_all("the check could not show that agreement", rows_checked=len(checked))

        local, usd, rows = ranking.rows[:end][is_local], self._answers.average_usd, self._progress.rows
        summary = self._summary(
            rounds=self._progress.rounds + (len(local) < len(self._pool)),
            rows_local=(rows_local := int(self._weights[local].sum())),
            share_local=rows_local / rows,
            bound=1 - min(self._allowed, sample.most_unseen(seen if end == ranking.eligible else most)) / rows,
            rows_checked=len(checked),
            by_label=self._by_label(given, np.where(at < end, ranking.answer[at], given)),
            saved_usd=usd and round(usd * len(local), 12),
        )
        return Step(summary, None, local, ranking.answer[:end][is_local])

    def _by_label(self, given: np.ndarray, ours: np.ndarray) -> list[LabelAgreement]:
        names, labels = self._answers.labels()
        theirs, alike = labels[given[given != NONE]], labels[ours[given != NONE]]
        found = [
            LabelAgreement(field=field, label=str(label), checked=int(checked), agreed=int(agreed))
            for (field, label), checked, agreed in zip(names, theirs.sum(0), (theirs * alike).sum(0), strict=True)
            if checked
        ]
        return sorted(found, key=lambda each: (each.agreed / each.checked, each.field, each.label))[:_LABELS_SHOWN]

    def _rank(self, rows: Indices) -> Ranking | None:
        return Ranking.of(rows, self._weights, self._answers, self._snapshot, self._wish)

    def _draw(self, size: int) -> Indices:
        return np.sort(self._random.permutation(self._pool)[:size])

    def _send(self, rows: Indices, *, is_random: bool = False, checked: bytes = b"") -> Step:
        sent = pack(np.union1d(unpack(self._progress.sent), rows))
        rounds = self._progress.rounds + 1
        return Step(replace(self._progress, rounds=rounds, sent=sent, is_random=is_random, checked=checked), rows)

    def _lacks_features(self) -> bool:
        """Two answers can be told apart unless their rows have nothing to go by."""
        return len(self._answers.texts) > 1

    def _nothing_to_learn(self) -> Step:
        return self._send_all(
            "too few rows have a vector" if self._lacks_features() else "the model gave only one answer"
        )

    def _send_all(self, why: str, rows_checked: int = 0) -> Step:
        rounds = self._progress.rounds + bool(len(self._pool))
        return Step(self._summary(rounds=rounds, rows_checked=rows_checked), None, why_none=why)

    def _summary(self, **figures: object) -> Distilled:
        summary = DistillSummary.model_validate(
            {"agreement": self._wish.agreement, "rows": self._progress.rows, **figures}
        )
        return replace(self._progress, sent=b"", checked=b"", summary=summary.model_dump())
