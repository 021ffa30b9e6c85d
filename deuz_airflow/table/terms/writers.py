"""A plan's request writers, which differ in tier, cache marks and output cap, and never in what they ask."""

import re
from functools import lru_cache

from deuz_airflow.core.billing.prices import Tier
from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.core.wire.writer import NOTHING_SHARED, RequestWriter, SharedText
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.state.experience import FEWEST_CACHED_ROWS, Lessons

_FEWEST_BYTES_PER_TOKEN = 3
"""Low, because a mark on a text that proves too short costs nothing."""
_OWN_CACHING = {"cache_control", "prompt_cache_options"}
_OWN_REASONING = re.compile("budget|reasoning", re.IGNORECASE)
_PAUSED = (
    "The shared text is not cached this time, because that lost money in an earlier run. It is tried again within ten "
    "runs, or at once with prompt_caching=True."
)


class Writers:
    def __init__(
        self,
        options: StoredOptions,
        schema: OutputSchema | None,
        instructions: str | None,
        shared: SharedText = NOTHING_SHARED,
    ) -> None:
        self.options, self._schema, self._instructions, self._shared = options, schema, instructions, shared
        self._get = lru_cache(maxsize=8)(self._build)

    def plain(self, tier: Tier | None = None) -> RequestWriter:
        """With only the cache marks that the user has asked for."""
        return self._get(tier or self.options.tier, False, None)

    def next(
        self, lessons: Lessons, *, left: int, total: int, tier: Tier | None = None, cap: int | None = None
    ) -> RequestWriter:
        """For a run that has `left` of its `total` rows to send."""
        pays = left >= FEWEST_CACHED_ROWS and lessons.favour_caching(total) and self._can_cache(self.plain(tier))
        return self._get(tier or self.options.tier, pays, cap)

    def notes(self, lessons: Lessons, total: int) -> list[str]:
        if total >= FEWEST_CACHED_ROWS and lessons.is_paused(total) and self._can_cache(self.plain()):
            return [_PAUSED]
        return []

    @property
    def may_tighten(self) -> bool:
        """Whether `max_output_tokens` does no more than cut an answer off. It can also bound or set the reasoning."""
        follows_cap = self.plain().model.host.effort_follows_cap and self.options.effort not in (None, "none")
        return not (self.options.embed or follows_cap or _OWN_REASONING.search(str(self.options.provider_options)))

    def _can_cache(self, writer: RequestWriter) -> bool:
        least = writer.can.least_cached_tokens
        is_ours = self.options.prompt_caching == "auto" and not _OWN_CACHING & set(self.options.provider_options or ())
        if not (is_ours and writer.takes_cache_marks) or least is None or self._shared.system is None:
            return False
        return len(writer.shared_text.encode()) >= least * _FEWEST_BYTES_PER_TOKEN

    def _build(self, tier: Tier, marks: bool, cap: int | None) -> RequestWriter:
        options = self.options
        changes = {
            "prompt_caching": marks if options.prompt_caching == "auto" else options.prompt_caching,
            "max_output_tokens": cap or options.max_output_tokens,
        }
        return RequestWriter(
            options.model,
            options.model_copy(update=changes),
            schema=self._schema,
            instructions=self._instructions,
            capabilities=options.capabilities,
            direct=tier == "standard",
            shared=self._shared,
            embedding=options.embedding,
        )
