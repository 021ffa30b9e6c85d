"""The output that `on_change` compares a run with."""

from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from deuz_airflow.table.environment import Locate, Location
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.output.finding import find_parquet
from deuz_airflow.table.output.footer import Footer, footer_in, read_own_footer
from deuz_airflow.table.state.folder import open_uncached


class LastOutput(NamedTuple):
    location: Location
    footer: Footer
    keeps_local: bool = False
    """Whether the answers that its classifier gave still stand."""


def last_output(options: TableOptions, own: Location | None, locate: Locate, *, simulated: bool) -> LastOutput | None:
    """The run's own, or else the last by name in `reuse_from`. A preview is how a change is tried, so it has none."""
    if options.on_change == "redo" or options.fresh or options.is_preview:
        return None
    if own and (footer := read_own_footer(own)) and _counts(footer, options):
        return LastOutput(own, footer, options.accepts_local(footer.local_agreement))
    for place in reversed(options.reuse_from or ()):
        for other, _ in reversed(find_parquet(locate(place))):
            with suppress(pa.ArrowInvalid, FileNotFoundError), open_uncached(other) as file:
                footer = footer_in(pq.read_metadata(file), other)
                if footer and _counts(footer, options) and (simulated or not footer.simulated):
                    return LastOutput(other, footer)
    return None


def _counts(footer: Footer, options: TableOptions) -> bool:
    if footer.vector_column and options.on_change == "keep":  # A vector is no answer to keep.
        return False
    return not footer.partial and footer.run_summary.succeeded > 0
