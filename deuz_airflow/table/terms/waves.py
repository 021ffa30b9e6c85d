"""How many times a run is likely to wait for the provider, found by playing it through with average rows."""

import math
from dataclasses import replace
from typing import NamedTuple

from msgspec.structs import replace as replace_field

from deuz_airflow.core.billing.records import ZERO, Amount
from deuz_airflow.table.state.experience import Lessons
from deuz_airflow.table.terms.balance import balanced, left_over
from deuz_airflow.table.terms.forecast import Forecast
from deuz_airflow.table.terms.holds import Holds, frame_of


class Waves(NamedTuple):
    waits: int | None
    """None if the money runs out first."""
    direct_rows: int
    """Those that are too few for a batch."""


def likely_waves(
    forecast: Forecast,
    estimated: float,
    money: Amount,
    *,
    canary: int,
    lessons: Lessons,
    may_tighten: bool,
    queue_tokens: float,
    batch_size: int,
) -> Waves:
    """`estimated` is a row's input as the writer estimates it."""
    holds = Holds(forecast.writer, forecast.rates, forecast.known)
    full, left, waves, long_rows = forecast.writer.max_output_tokens, forecast.rows, 0, 0.0
    costs = ((forecast.pico or 0) / max(left, 1), forecast.input_tokens + forecast.output_tokens)
    least, direct, is_first = forecast.writer.can.least_batch_requests, 0, True
    queued = max(least, int(min(left, queue_tokens / estimated)))
    while left or long_rows >= 0.5:
        in_round = canary if canary and is_first else left
        wanted, again = min(in_round, queued), round(long_rows)
        cap = full
        if may_tighten and forecast.rows - left >= lessons.answers_to_learn:
            cap = holds.cap_for(wanted, again, money, estimated)
        elif may_tighten and lessons.remember_lengths and wanted * holds.share(money, estimated) > 1:
            cap = holds.cap_from_memory(wanted, money, ZERO, estimated) or full
        share = holds.share(money, estimated, cap)
        sent = int(min(wanted, 1 / share))
        resent = int(min(again, max(0, 1 - sent * share) / holds.share(money, estimated)))
        if not sent + resent:
            return Waves(None, direct)
        sent = sent and balanced(in_round, sent, least)
        # A direct row costs about two of the others.
        rows, dearer = sent + resent, left_over(sent + resent, batch_size, least)
        long_rows += sent * _share_longer(holds, cap) * (cap < full) - resent
        money = Amount(*(int(room - (rows + dearer) * cost) for room, cost in zip(money, costs, strict=True)))
        left, waves, direct = left - sent, waves + (dearer < rows), direct + dearer
        if is_first:
            holds, is_first = _after_a_wave(holds, forecast, estimated), False
    return Waves(waves, direct)


def _share_longer(holds: Holds, cap: int) -> float:
    lengths = holds.known.lengths
    return sum(count for length, count in lengths.items() if length > cap) / max(1, sum(lengths.values()))


def _after_a_wave(holds: Holds, forecast: Forecast, estimated: float) -> Holds:
    """Stands in for what the run will have learned by then."""
    known, frame = holds.known, frame_of(holds.writer)
    if not known.lengths:
        known = replace_field(known, lengths={math.ceil(forecast.output_tokens): 100})
    if known.frame != frame:
        known = replace_field(known, frame=frame, least_input=math.ceil(forecast.input_tokens))
    return replace(holds, known=known)
