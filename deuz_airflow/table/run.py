"""A whole table in one call, without Airflow."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from deuz_airflow.core.clock import WALL_CLOCK, Clock
from deuz_airflow.core.errors import running_users_code
from deuz_airflow.table.engine.engine import open_engine
from deuz_airflow.table.engine.progress import Progress, ProgressLog, Wait
from deuz_airflow.table.environment import Environment, PathArgument
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.state.records import Claim
from deuz_airflow.table.summary import RunSummary

log = logging.getLogger(__name__)


def run_table(
    source: Any,
    output_path: PathArgument,
    *,
    api_key: str | None = None,
    base_url: str | None = None,
    headers: Mapping[str, str] | None = None,
    cloud: Mapping[str, Any] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    transport: Any = None,
    clock: Clock = WALL_CLOCK,
    **options: Any,
) -> RunSummary:
    """Send a table through a model, wait, and write it back as Parquet with the answers and their cost.

    `options` are those of `TableOptions`. If the call is interrupted, its batches go on, and the same call resumes.
    """
    checked = TableOptions.check({"source": source, "output_path": output_path, **options})
    return run_to_end(checked, Environment(api_key, base_url, headers, transport, clock, cloud=cloud), on_progress)


def embed_table(source: Any, output_path: PathArgument, **options: Any) -> RunSummary:
    """`run_table` for embeddings: each row's prompt gives a vector of unit length, in the column `embedding`."""
    options["embed"] = True
    return run_table(source, output_path, **options)


def run_to_end(
    options: TableOptions,
    environment: Environment,
    on_progress: Callable[[Progress], None] | None = None,
    claim: Claim | None = None,
) -> RunSummary:
    with open_engine(options.output_path, environment, options) as engine:
        engine.on_progress = running_users_code("on_progress")(on_progress or ProgressLog(log.info, environment.clock))
        claim = engine.begin(options, claim)
        progressed_at = environment.clock.now()
        while isinstance(outcome := engine.step(claim, progressed_at), Wait):
            progressed_at = engine.sleep_through(outcome)
    assert outcome is not None
    return outcome
