"""Who may work on an output, and what a run inherits when it begins."""

import secrets

from msgspec.structs import replace

from deuz_airflow.core.errors import BatchError
from deuz_airflow.core.providers.hosts import parse_model
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.output.footer import Footer
from deuz_airflow.table.plan.live import keeps_database
from deuz_airflow.table.state.folder import StateFolder
from deuz_airflow.table.state.records import Claim, Header, PastRun, Plan, Receipt, Run, State
from deuz_airflow.table.summary import RunSummary

_PAST_RUNS_KEPT = 50


def unnamed_claim(state: State | None, plan: Plan) -> Claim:
    """The claim of a caller with no run id: it resumes an unfinished run of the same requests, or starts a new one."""
    run = state.run if state else None
    # A query without ORDER BY gives the same rows in another order.
    is_same = run and (run.plan.unordered_digest == plan.unordered_digest or run.plan.digest == plan.digest)
    if run and is_same and _is_unfinished_call(run):
        return replace(run.claim, generation=secrets.token_hex(4))
    return new_unnamed_claim()


def new_unnamed_claim() -> Claim:
    return Claim(Claim.UNNAMED, f"run-{secrets.token_hex(6)}", secrets.token_hex(4))


def _is_unfinished_call(run: Run) -> bool:
    return run.claim.is_unnamed and run.phase == "open"


def taken_over(claim: Claim, run: Run, url: str) -> BatchError:
    later = "A later call" if run.claim.is_unnamed else f"Run {run.claim.run_id} of {run.claim.owner}"
    return BatchError(
        f"{later} has taken over {url}, with the answers and open batches of run "
        f"{claim.run_id}. Nothing is lost or paid twice. If both should finish, give each its own output_path.",
        "stopped",
    )


def require_free(claim: Claim, options: TableOptions, state: State | None, footer: Footer | None, url: str) -> None:
    """Refuse a claim that must not replace the current run."""
    owner = state.run.claim.owner if state else footer.owner if footer else claim.owner
    if state and any(past.claim == claim for past in state.header.past_runs):
        raise taken_over(claim, state.run, url)
    if owner != claim.owner and not options.take_over:
        raise BatchError(
            f"{url} belongs to {_named(owner)}, and this is {_named(claim.owner)}. Choose another output_path, or set "
            "take_over=True (--take-over) if this one is to replace it."
        )
    if state and state.in_flight and not keeps_database(state.run.plan, options.shared_budget):
        raise BatchError(
            f"{url} has batches open under a shared budget, which has to be told what they cost. Give the same "
            "shared_budget until they have been collected.",
            "stopped",
        )
    host = parse_model(options.model).host
    for batch in state.in_flight if state else []:
        # Reading those batches would mean sending this provider's key to the other one.
        if parse_model(batch.model).host.provider != host.provider:
            raise BatchError(
                f"{url} still has a batch open on {batch.model}, which a key for {host.title} cannot read. Let that "
                f"run finish, or end it with `deuz cancel {url}` and its key, then try again.",
                "stopped",
            )


def _named(owner: str) -> str:
    return "`run_table` or `deuz run`" if owner == Claim.UNNAMED else owner


def require_unmixed(simulated: bool, state: State | None, footer: Footer | None, folder: StateFolder) -> None:
    """The output is the cache, so after a rehearsal a real run would keep the made-up answers as its own."""
    holds = [footer.simulated] if footer else []
    holds += [state.run.plan.simulated] if state and (state.answers or state.in_flight) else []
    if (not simulated) in holds:
        held, key = ("real", "the simulator's") if simulated else ("simulated", "a real one")
        mend = "" if simulated else f", or delete it and {folder.root.url}"
        raise BatchError(
            f"{folder.output.url} holds {held} answers, and this run's key is {key}. The two are never mixed. "
            f"Choose another output_path{mend}."
        )


def inherit(state: State | None, claim: Claim, plan: Plan, now: float) -> State:
    """The state with `plan` as the claim's current plan. A run keeps its spend and its `fresh` over clears."""
    run = Run(claim, now, plan, first_plan=plan.id)
    if state is None:
        return State(Header(run))
    state, before = _with_first_receipt(state), state.run
    if before.plan.simulated and not plan.simulated:
        # A rehearsal's outputs cost nothing, and must never be taken back as this job's own.
        state = replace(state, header=replace(state.header, receipts=[], experience=None))
    if before.claim.is_same_run(claim):
        run = replace(run, started_at=before.started_at, freshened=before.freshened, earlier_bill=before.earlier_bill)
        return state.with_run(replace(run, first_plan=before.first_plan, distilled=before.distilled))
    past_runs = [PastRun(before.claim, state.bill, before.freshened)]
    for past in state.header.past_runs[:_PAST_RUNS_KEPT]:
        if past.claim.is_same_run(claim):
            run = replace(run, freshened=past.freshened, earlier_bill=past.bill)
        else:
            past_runs.append(past)
    open_batches = {batch.token: batch for batch in state.in_flight}
    if claim.is_unnamed and _is_unfinished_call(before):
        # Mending some rows and calling again must not buy the others a third time.
        run, answers = replace(run, freshened=before.freshened), state.answers
    else:
        answers = [replace(file, ignored=False) for file in state.answers]
    return State(replace(state.header, run=run, past_runs=past_runs), open_batches, answers)


def _with_first_receipt(state: State) -> State:
    """Format 1 wrote no receipts, so all that tells of its output is the run that is about to be replaced."""
    run = state.run
    if state.header.receipts or run.phase != "published" or run.staged:
        return state
    receipt = Receipt(run.plan.id, None, digest=run.plan.digest, failed=RunSummary.model_validate(run.summary).failed)
    return replace(state, header=replace(state.header, receipts=[receipt]))
