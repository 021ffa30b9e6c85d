"""Which of a classifier's answers stand in a new plan. They cost nothing, so each plan decides that anew."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from deuz_airflow.table.answers.records import write_answers
from deuz_airflow.table.environment import Location
from deuz_airflow.table.options import StoredOptions
from deuz_airflow.table.output.footer import Footer
from deuz_airflow.table.output.published import answers_in, open_published, published_hashes
from deuz_airflow.table.state.index import Index
from deuz_airflow.table.state.keys import KeySet, find, fingerprint
from deuz_airflow.table.state.records import Origin, State
from deuz_airflow.table.state.snapshot import Snapshot


def distilling_key(state: State) -> str:
    wish = state.options.distill
    return fingerprint([state.run.plan.digest, wish and wish.model_dump(), state.options.fresh])


def with_standing_local(state: State, snapshot: Snapshot, footer: Footer | None, now: float) -> State:
    """An interrupted run's answers go unless it carries on unchanged, or the rows that it left would get a second
    allowance of wrong answers."""
    run, options, folder = state.run, state.options, snapshot.folder
    distilled = run.distilled if run.distilled and run.distilled.key == distilling_key(state) else None
    answers = [
        file for file in state.answers if file.origin != Origin.LOCAL or (distilled and file.name == distilled.file)
    ]
    if footer and (not options.fresh or (run.freshened and footer.run_summary.run_id == run.claim.run_id)):
        records = published_local(folder.output, footer, options, snapshot.index)
        if file := write_answers(folder, Origin.LOCAL, records, now):
            answers.append(replace(file, agreement=footer.local_agreement))
    return replace(state.with_run(replace(run, distilled=distilled)), answers=answers)


def published_local(output: Location, footer: Footer, options: StoredOptions, index: Index) -> Iterator[pa.RecordBatch]:
    """Without the rows that have gained copies, since the check counted each as often as it occurred then."""
    if not options.accepts_local(footer.local_agreement):
        return
    with open_published(output, footer) as file:
        rows = find(published_hashes(file, footer), index.key)
        before, now = (np.bincount(each, minlength=len(index)) for each in (rows[rows >= 0], index.leader))
        # A row that keeps an earlier job's answer has no prompt to send.
        grown = KeySet(index.key.filter((now > before) & (index.occurrence == 0) & (index.definition == 0)))
        yield from (records.filter(~grown.has(records["key"])) for records in answers_in(file, footer, local=True))
