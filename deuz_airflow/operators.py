"""The operators. Each is a few lines over the table engine, which is imported only when a task runs."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from uuid import uuid4

from deuz_airflow.compat import BaseOperator, Context, expanded_arguments, with_keys_in_xcom
from deuz_airflow.table.options import LiveOptions
from deuz_airflow.tasks.handle import RUN_KEY, RunHandle, failing_without_retries
from deuz_airflow.tasks.marker import misses_published_output, read_marker, write_marker
from deuz_airflow.tasks.options import TableOperator, takes_options
from deuz_airflow.tasks.stepping import SteppingOperator


class DeuzBatchOperator(SteppingOperator, TableOperator):
    """Sends a table through a model, waits, and publishes it as Parquet. Returns the run's summary.

    Takes every field of `TableOptions`, and:

    :param deuz_conn_id: A connection of type `deuz`.
    :param deferrable: Wait in the triggerer, holding no worker.
    """

    def execute(self, context: Context) -> dict[str, Any]:
        ti = context["ti"]
        with failing_without_retries():
            options = self.table_options(context)
            run = RunHandle(
                options.output_path, self.deuz_conn_id, ti.dag_id, ti.task_id, _index(ti), ti.run_id, str(uuid4())
            )
            earlier, is_retry = read_marker(context, run) or (None, False)
            if earlier and is_retry:
                # Its own output, even if the template gives another one by now.
                run = replace(run, output_path=earlier.output_path, attempt=earlier.attempt)
            with run.open() as engine:
                run = replace(run, output_path=engine.output.url)
            # For the Batches tab, which also reads the rendered fields. It goes first, before the work can fail.
            ti.xcom_push(RUN_KEY, run.as_json())
            with run.open(options, context) as engine:
                was_here = earlier is not None and earlier.output_path == run.output_path
                has_begun = was_here or misses_published_output(context, run)
                must_exist = is_retry or (has_begun and not options.fresh)
                engine.on_progress = self.progress_log()
                engine.begin(options, run.claim, must_exist=must_exist)
                write_marker(context, run)
                return self.advance(context, engine, run)


class DeuzEmbedOperator(DeuzBatchOperator):
    """`DeuzBatchOperator` for embeddings: each row's prompt gives a unit vector, in the column `embedding`."""

    fixed_options: ClassVar = {"embed": True}


class DeuzSubmitOperator(DeuzBatchOperator):
    """Ends once every row has been sent. Returns the handle for `DeuzBatchSensor` and `DeuzCollectOperator`.

    Takes the arguments of `DeuzBatchOperator`. Where a queue or a budget forces waves, it defers between them.
    """

    goal = "sent"


class DeuzCollectOperator(SteppingOperator):
    """Reads a submitted run's answers, resends failures and publishes. Returns the run's summary.

    `output_schema`, `embed`, `prices` and `shared_budget` are the submit task's, unless they are given here.

    :param run: The output of a `DeuzSubmitOperator`.
    :param deferrable: Wait in the triggerer, holding no worker.
    """

    template_fields: Sequence[str] = ("run",)

    @takes_options(LiveOptions)
    def __init__(self, *, run: Any, **kwargs: Any) -> None:
        given = {name: kwargs.pop(name) for name in LiveOptions.model_fields if name in kwargs}
        LiveOptions.check(given)
        super().__init__(**kwargs)
        self.run = run
        # A DAG's default is weaker than what the submit task was told.
        self._defaults = {name: given.pop(name) for name in [*given] if given[name] is kwargs["default_args"].get(name)}
        self._given = given

    def execute(self, context: Context) -> dict[str, Any]:
        with failing_without_retries():
            run = RunHandle.read(self.run)
            with run.open(self.live_options(context, run)) as engine:
                engine.renew(run.claim, str(context["ti"].max_tries))
                return self.advance(context, engine, run)

    def live_options(self, context: Context, run: RunHandle) -> LiveOptions:
        submit = _submit_task(context, run)
        wired = {name: getattr(submit, name) for name in LiveOptions.model_fields} if submit else {}
        return LiveOptions.check(self._defaults | wired | self._given)


class DeuzEstimateOperator(TableOperator):
    """Says what `DeuzBatchOperator` would send and cost with the same options. Needs no key and writes nothing.

    Returns the estimate without its sample prompts, which hold cells and so go to the log only.
    """

    ui_color = "#f3f0fb"

    def __init__(self, *, output_path: Any = None, **kwargs: Any) -> None:
        super().__init__(output_path=output_path, **kwargs)

    def execute(self, context: Context) -> dict[str, Any]:
        from deuz_airflow.table.estimate import estimate
        from deuz_airflow.tasks.environment import AirflowEnvironment

        with failing_without_retries():
            result = estimate(self.table_options(context), AirflowEnvironment(context=context))
        for line in (result, *result.assumptions):
            self.log.info("%s", line)
        for warning in result.warnings:
            self.log.warning("%s", warning)
        for prompt in result.sample_prompts:
            self.log.info("A sample prompt:\n%s", prompt)
        return with_keys_in_xcom(self, context, result.model_dump(mode="json", exclude={"sample_prompts"}))


def _index(ti: Any) -> int:
    return -1 if ti.map_index is None else int(ti.map_index)


@dataclass
class _AtIndex:
    """A task instance as it would be at another map index."""

    instance: Any
    map_index: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.instance, name)


def _submit_task(context: Any, run: RunHandle) -> BaseOperator | None:
    """The task that made a handle, if it is in this DAG. Classes and functions can't travel in XCom."""
    dag = context["dag"]
    task: Any = dag.task_dict.get(run.task_id) if dag.dag_id == run.dag_id else None
    if hasattr(task, "expand_input") and not isinstance(task, BaseOperator):
        task = task.unmap(expanded_arguments(task, ChainMap({"ti": _AtIndex(context["ti"], run.map_index)}, context)))
    return task if isinstance(task, TableOperator) else None
