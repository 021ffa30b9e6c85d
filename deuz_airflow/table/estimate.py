"""What a run would send and cost, without a key, a call or a write."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import attrgetter, mul
from typing import Any

import numpy as np
from pydantic import BaseModel

from deuz_airflow.core.billing.budget import Budget
from deuz_airflow.core.billing.prices import rates_for
from deuz_airflow.core.money import dollars, to_usd
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.core.text import counted
from deuz_airflow.table.answers import answer_kind
from deuz_airflow.table.answers.retry import RetryPolicy
from deuz_airflow.table.chunks import rows_in_a_chunk
from deuz_airflow.table.distill.sizes import fewest_sent
from deuz_airflow.table.environment import Environment, PathArgument
from deuz_airflow.table.groups.forecast import likely_merges, most_merge_tokens
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.output.footer import Footer, read_own_footer
from deuz_airflow.table.output.published import read_back
from deuz_airflow.table.plan.accidents import shrinkage
from deuz_airflow.table.plan.canary import canary_size
from deuz_airflow.table.plan.local_answers import published_local
from deuz_airflow.table.plan.requests import Chunk, RequestStream, open_requests
from deuz_airflow.table.plan.reuse import Matching
from deuz_airflow.table.state.contents import readable_prompts
from deuz_airflow.table.state.experience import Experience, Lessons
from deuz_airflow.table.state.folder import StateFolder, explaining_storage_errors
from deuz_airflow.table.state.index import ASKED, BAD_FILE, SKIPPED, TOO_LARGE, Index
from deuz_airflow.table.state.journal import Journal
from deuz_airflow.table.state.records import Origin
from deuz_airflow.table.terms.balance import too_few_for_a_batch
from deuz_airflow.table.terms.forecast import Forecast
from deuz_airflow.table.terms.holds import Holds
from deuz_airflow.table.terms.waves import Waves, likely_waves
from deuz_airflow.table.terms.writers import Writers

_SAMPLES = 3
_SAMPLE_CHARACTERS = 2000


class TableEstimate(BaseModel):
    """Fields can also be looked up by key, as they are in XCom."""

    model: str
    rows: int
    rows_to_send: int
    """After skipping empty rows, sending equal rows once, and reusing earlier answers."""
    rows_reused: int
    rows_skipped: int
    rows_too_large: int
    """For the provider, or for the model's context."""
    rows_with_bad_files: int = 0
    requests: int = 0
    """As many as `rows_to_send`, unless groups are cut into parts and merged."""
    input_tokens: int
    cached_input_tokens: int
    """The part of `input_tokens` that is likely to be read from a prompt cache."""
    output_tokens: int
    batches: int
    canary_rows: int
    """How many go first, to see whether the job works."""
    waves: int | None
    """How many times the run waits for the provider, one after another. None if `budget_usd` runs out first."""
    queue_fills: int | None
    """How often `max_enqueued_tokens` is filled. None without it, since providers publish no quota."""
    likely_usd: float | None
    worst_case_usd: float | None
    """One attempt at every row, with each answer as long as `max_output_tokens` allows."""
    least_rows_to_send: int | None = None
    least_usd: float | None = None
    """With `distill`, these two are the low end of a range. The other figures are for sending every row."""
    assumptions: list[str]
    warnings: list[str]
    sample_prompts: list[str]

    def __getitem__(self, name: str) -> Any:
        return self.model_dump()[name]

    def __str__(self) -> str:
        cost = "an unknown amount"
        if self.likely_usd is not None and self.worst_case_usd is not None:
            cost = f"about {dollars(self.likely_usd)}, and at most {dollars(self.worst_case_usd)}"
        if (least := self.least_rows_to_send) is not None:
            span = (
                ""
                if self.likely_usd is None
                else f", for about {dollars(self.least_usd)} to {dollars(self.likely_usd)}"
            )
            return f"Between {least:,} and {self.rows_to_send:,} of {self.rows:,} rows would go to {self.model}{span}."
        requests = f" in {self.requests:,} requests" if self.requests > self.rows_to_send else ""
        return f"{self.rows_to_send:,} of {self.rows:,} rows would go to {self.model}{requests}, for {cost}."


def estimate_table(source: Any, output_path: PathArgument | None = None, **options: Any) -> TableEstimate:
    """Estimate `run_table` with the same options. With `output_path`, answers that it would reuse are left out."""
    for name in ("api_key", "base_url", "headers", "cloud"):
        options.pop(name, None)
    return estimate(TableOptions.check({"source": source, "output_path": output_path, **options}), Environment())


def estimate(options: TableOptions, environment: Environment) -> TableEstimate:
    folder = StateFolder(environment.locate_output(options.output_path)) if options.output_path else None
    output, kind = folder.output if folder else None, answer_kind(options)
    with explaining_storage_errors(output.url if output else "the estimate"):
        footer = read_own_footer(output) if output else None
        samples: list[str] = []
        measures = [np.empty((2, 0), np.int32)]
        with open_requests(options, kind, environment, output) as stream:
            for chunk in stream.chunks():
                prompts = readable_prompts(chunk.requests["content"].drop_null()[: _SAMPLES - len(samples)])
                samples += [prompt[:_SAMPLE_CHARACTERS] for prompt in prompts.to_pylist()]
                measures += _measure(stream, chunk)
        index = stream.index()
        matching = Matching(index, RetryPolicy(options, stream.writer.max_output_tokens, kind))
        matching.wanted[index.definition > 0] = False
        lessons = Lessons(_match(matching, stream, environment, folder, footer), Experience(stream.job))
        todo = np.flatnonzero(matching.unsent).astype(np.int32)
        all_tokens, all_bytes = np.concatenate(measures, axis=1)

    writers = Writers(options, kind.schema, stream.instructions, index.shared)
    rates = rates_for(options.model, options.tier, environment.clock.now(), options.prices)

    def forecast_of(rows: np.ndarray, more_bytes: int = 0) -> Forecast:
        return Forecast.of(writers, rates, lessons, len(rows), index.text_bytes(rows) + more_bytes)

    def output_rows(mask: np.ndarray) -> int:
        return int(index.by_output_row(mask).sum())

    is_merge = index.merges_among(todo)
    first = forecast_of(ahead := todo[~is_merge])
    merges = likely_merges(index, todo[is_merge], first.output_tokens)
    forecast = forecast_of(np.append(ahead, merges.rows), merges.text_bytes)
    canary = min(canary_size(options, lessons.earlier, first), output_rows(index.kind == ASKED))
    tokens, line_bytes = all_tokens[ahead].astype(np.int64), all_bytes[ahead].astype(np.int64)
    waves, direct = _waves(writers, first, lessons, tokens, canary)
    levels, batched_bytes = merges.levels * (options.tier == "batch"), line_bytes[direct:]
    if levels and len(merges.rows) < options.can.least_batch_requests:
        levels, direct = 0, direct + len(merges.rows)
    waves = None if waves is None else waves + levels
    fills = math.ceil(tokens.sum() / options.max_enqueued_tokens) if options.max_enqueued_tokens else None
    fewest = _fewest_batches(options, batched_bytes, min(canary, len(batched_bytes))) + levels
    batches = max(fewest, min(fills or 0, len(batched_bytes) // options.can.least_batch_requests), waves or 0)
    standard = replace(forecast, rates=rates_for(options.model, "standard", environment.clock.now(), options.prices))

    def usd(pico_of: Callable[[Forecast], int | None]) -> float | None:
        """The rows that are too few for a batch count as average ones."""
        usual, share = pico_of(forecast), min(1, direct / max(forecast.rows, 1))
        dearer = pico_of(standard) if direct else usual
        return None if usual is None or dearer is None else to_usd(usual + round((dearer - usual) * share))

    likely = usd(attrgetter("pico"))
    least = fewest_sent(wish, len(todo), int(index.leads().sum()) - len(todo)) if (wish := options.distill) else None
    worst_tokens = all_tokens[todo] + most_merge_tokens(index, todo, forecast.writer.max_output_tokens)
    objection = stream.kept_rows.objection(todo, forecast_of)
    to_send, too_large = output_rows(matching.unsent), index.by_output_row(index.kind == TOO_LARGE)
    is_reused = index.by_output_row(index.kind == ASKED) & ~index.by_output_row(matching.unsent) & ~too_large
    return TableEstimate(
        model=options.model,
        rows=output_rows(np.ones(len(index), bool)),
        rows_to_send=to_send,
        rows_reused=int(is_reused.sum()),
        rows_skipped=int((index.kind == SKIPPED).sum()),
        rows_too_large=int(too_large.sum()),
        rows_with_bad_files=int((index.kind == BAD_FILE).sum()),
        requests=forecast.rows,
        input_tokens=round(forecast.input_tokens * forecast.rows),
        cached_input_tokens=round(forecast.cached_tokens * forecast.hits),
        output_tokens=round(forecast.output_tokens * forecast.rows),
        batches=batches * (options.tier == "batch"),
        canary_rows=canary,
        waves=waves,
        queue_fills=fills,
        likely_usd=likely,
        worst_case_usd=usd(lambda each: _worst_pico(each, worst_tokens)),
        least_rows_to_send=least,
        least_usd=None if least is None or likely is None else likely * least / max(1, len(todo)),
        assumptions=list(_assumptions(options, forecast, canary)),
        warnings=[
            *([f"The run would stop. {objection}"] if objection else []),
            *stream.warnings,
            *stream.writer.warnings,
            *matching.warnings,
            *[f"{counted(direct, 'request')} would be sent {too_few_for_a_batch(options)}."] * bool(direct),
            *writers.notes(lessons, len(todo)),
            *_warnings(stream, index, footer, likely, waves),
        ],
        sample_prompts=samples,
    )


def _waves(writers: Writers, forecast: Forecast, lessons: Lessons, worst_tokens: np.ndarray, canary: int) -> Waves:
    options = writers.options
    if options.tier == "standard" or not forecast.rows:
        return Waves(0, 0)
    return likely_waves(
        forecast,
        float(worst_tokens.mean()),
        Budget("estimate", usd=options.budget_usd).room().now,
        canary=canary,
        lessons=lessons,
        may_tighten=writers.may_tighten,
        queue_tokens=options.max_enqueued_tokens or math.inf,
        batch_size=options.batch_size or forecast.rows + options.can.least_batch_requests,
    )


def _fewest_batches(options: TableOptions, line_bytes: np.ndarray, canary: int) -> int:
    host = parse_model(options.model).host
    rows = min(options.batch_size or host.max_requests, host.max_requests)
    each_row = max(1 / rows, line_bytes.sum() / max(len(line_bytes), 1) / host.max_bytes)
    return sum(math.ceil(round(count * each_row, 9)) for count in (canary, len(line_bytes) - canary))


def _worst_pico(forecast: Forecast, worst_tokens: np.ndarray) -> int | None:
    if forecast.rates is None:
        return None
    holds = Holds(forecast.writer, forecast.rates, forecast.known)
    sizes, counts = np.unique(worst_tokens, return_counts=True)
    return int(sum(map(mul, holds.pico(holds.input_tokens(sizes.tolist())), counts.tolist())))


def _measure(stream: RequestStream, chunk: Chunk) -> Iterator[np.ndarray]:
    """Each row's input tokens at worst, and its bytes on the wire, where it has its own copy of the instructions."""
    writer, step = stream.writer, rows_in_a_chunk(len(stream.writer.body(" ")))
    for start in range(0, len(chunk.contents), step):
        contents = [content or " " for content in chunk.contents[start : start + step]]
        own = chunk.instructions and chunk.instructions[start : start + step]
        sizes = list(map(len, writer.lines("estimate", 0, contents, own)))
        yield np.array([writer.input_tokens(contents, own), sizes], np.int32)


def _match(
    matching: Matching,
    stream: RequestStream,
    environment: Environment,
    folder: StateFolder | None,
    footer: Footer | None,
) -> Experience | None:
    """Cross off what is answered, and give what the job has shown before."""
    options, state = stream.options, None
    if folder:
        journal = Journal(folder)
        journal.refresh()
        state = journal.state if journal.exists else None
        if footer and not options.fresh:
            matching.cross_off(read_back(folder.output, footer))
            matching.cross_off(published_local(folder.output, footer, options, matching.index))
        if state and not options.fresh:
            paid = [file for file in state.answers if file.origin != Origin.LOCAL]
            matching.cross_off_state(folder, paid, state.in_flight)
    if options.reuse_from is not None and not options.fresh:
        # With no key to go by, take it that the run goes where the earlier ones went.
        own = folder.output if folder else None
        others = matching.other_outputs(options.reuse_from, environment.locate, own, simulated=True)
        matching.cross_off(matching.borrow(others))
    return matching.experience(stream.job, stream.fingerprints, footer, state.header.experience if state else None)


def _assumptions(options: TableOptions, forecast: Forecast, canary: int) -> Iterator[str]:
    known, measure = forecast.known, "run with `limit` to measure it"
    earlier = f"as in {counted(known.answers, 'earlier answer')}"
    if known.input_tokens:
        yield f"Input tokens are counted from the length of the text, at the same rate {earlier}."
    else:
        yield "Input tokens are counted from the length of the text, not by the model's tokenizer."
    answer = f"An answer takes {math.ceil(forecast.output_tokens):,} tokens"
    if not options.embed:
        yield (
            f"{answer}, the average in the earlier output."
            if known.answers
            else f"{answer} with its reasoning. That is a guess: {measure}."
        )
    if cached := forecast.cached_tokens:
        basis = f"That is a guess: {measure}." if known.hit_rate is None else "Earlier rows did."
        yield f"The rows share {cached:,} tokens, and {forecast.hit_rate:.0%} find them in the prompt cache. {basis}"
    if options.distill:
        yield f"Only the run can tell how many rows go, in up to {options.distill.max_rounds} rounds."
    elif canary:
        yield f"The job has not succeeded before, so {counted(canary, 'row goes', 'rows go')} first, as a canary."
    if longest := forecast.writer.max_output_tokens:
        yield f"The worst case has every answer use all {longest:,} tokens of max_output_tokens."
    yield f"Prices are today's {options.tier} rates, with no second attempt or fallback."
    if surcharge := parse_model(options.model).host.regional_percent - 100:
        yield f"They are those of the global endpoint. In any other location the run counts {surcharge}% more."
    if options.shared_budget:
        yield "The waves leave out shared_budget, whose room is known only when the run starts."


def _warnings(
    stream: RequestStream, index: Index, footer: Footer | None, likely: float | None, waves: int | None
) -> Iterator[str]:
    options = stream.options
    grouped_rows = stream.grouping.grouped_rows if stream.grouping else None
    if shrunk := shrinkage(options, index, stream.filled_cells, grouped_rows, footer, []):
        yield f"The run would stop. {shrunk}"
    if not len(index):
        yield "The source has no rows."
    if likely is None:
        yield f"No {options.tier} price is known for {options.model}. Check its name, or give its rates in `prices`."
    elif options.budget_usd is not None and likely > options.budget_usd:
        yield f"The likely cost is above budget_usd ({dollars(options.budget_usd)}), so the run may stop part-way."
    elif waves is None:
        yield "budget_usd leaves too little room for the worst case of one request, so the run may stop part-way."
