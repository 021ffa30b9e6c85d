"""Where a run stages its batches' files, and what killed workers have left there."""

import logging

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.wire.gateway import Gateway
from deuz_airflow.table.environment import Locate, Location
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.state.records import State

log = logging.getLogger(__name__)

_BESIDE_THE_STATE = "_deuz_staging"


def checked_staging(options: TableOptions, output: Location, gateway: Gateway, locate: Locate) -> str | None:
    """Also refuses a run whose batches can't be made, even if today's few rows would need none."""
    if options.tier == "standard":
        return None
    if (least := options.can.least_batch_requests) > (options.batch_size or least):
        raise BatchError(f"{gateway.model.host.title} fails a batch of fewer than {least:,} rows. Raise batch_size.")
    root, staging = None, gateway.staging
    if staging and options.staging_path is not None:
        root = locate(options.staging_path).url
    elif staging and staging.is_on_its_store(output.url):
        root = f"{staging.usable_part(output.url.rpartition('/')[0])}/{_BESIDE_THE_STATE}"
    gateway.check_batches(root)
    return root


def sweep_staged(state: State, gateway: Gateway, now: float) -> None:
    """Other runs may share the folder, so of one that is not ours only the requests go, once no job can need them."""
    if not (gateway.staging and state.run.plan.staging):
        return
    ours = {batch.upload_id: batch.in_flight for batch in state.batches.values()}
    try:
        for folder, made_at in gateway.staging.folders(state.run.plan.staging).items():
            if not ours.get(folder, made_at + 2 * gateway.model.host.window_seconds > now):
                gateway.staging.remove(folder, keep_results=folder not in ours)
    except BatchError as error:
        log.warning("Staged files were not cleared away: %s", error)
