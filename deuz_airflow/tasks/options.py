"""`TableOptions` as operator arguments: what Airflow is told of them, renders, and may store."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel

from deuz_airflow.compat import BaseOperator, Context, XComArg
from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.options import NOT_FOR_EMBEDDINGS, TableOptions
from deuz_airflow.tasks.sources import Query, Sealed, is_local_path, is_reference, sealed

F = TypeVar("F", bound=Callable[..., None])

PATHS = ("source", "output_path", "reuse_from", "prompt_file", "attachments_root", "staging_path")
TEMPLATED = (
    *PATHS,
    "model",
    "vars",
    "budget_usd",
    "fresh",
    "on_change",
    "max_shrink",
    "fallback_at",
    "limit",
    "sample",
    "poll_interval",
)

_PROMPTS = ("prompt", "instructions", "merge_prompt")
_ATTRIBUTES = {"task_type": "embedding_task_type"}
"""Airflow has this name for an operator's class."""
_STAND_INS = {"model": "openai:any", "source": None, "output_path": None}
_AIRFLOW_ARGUMENTS = inspect.signature(BaseOperator.__init__).parameters


def takes_options(model: type[BaseModel]) -> Callable[[F], F]:
    """List a model's fields in an `__init__`'s signature, where `default_args`, `partial` and `expand` look."""

    def declare(init: F) -> F:
        signature = inspect.signature(init)
        *own, rest = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        options = [inspect.Parameter(name, keyword, default=_default(model, name)) for name in model.model_fields]
        init.__signature__ = signature.replace(parameters=[*own, *options, rest])  # type: ignore[attr-defined]
        return init

    return declare


def _default(model: type[BaseModel], name: str) -> Any:
    field = model.model_fields[name]
    return inspect.Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def check_at_parse(arguments: Mapping[str, Any]) -> None:
    """Refuse now what can be judged without a run. Airflow's own arguments are passed over."""
    known = {}
    for name, value in arguments.items():
        if name in _AIRFLOW_ARGUMENTS or name in ("deuz_conn_id", "deferrable") or name.startswith("_"):
            continue
        if name not in TEMPLATED and name in TableOptions.model_fields and _holds_reference(value):
            mend = " Pass it in `vars`, and write {{ vars.name }}." if name in _PROMPTS else ""
            raise BatchError(f"`{name}` is not templated by Airflow, so it cannot be another task's output.{mend}")
        if name not in TEMPLATED or not (_is_template(value) or _holds_reference(value)):
            known[name] = value
    TableOptions.check(_STAND_INS | known)


def _is_template(value: object) -> bool:
    return isinstance(value, str) and ("{{" in value or "{%" in value)


def _holds_reference(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return is_reference(value) or any(map(is_reference, items)) or any(XComArg.iter_xcom_references(value))


class TableOperator(BaseOperator):
    """Holds each of `TableOptions` as an attribute, of the same name unless Airflow has taken that."""

    template_fields: Sequence[str] = (*TEMPLATED, "deuz_conn_id")
    # Airflow keeps the arguments as they were given too, and a source such as a data set may not be copied.
    shallow_copy_attrs: Sequence[str] = ("prompt", "prices", "_BaseOperator__init_kwargs")
    fixed_options: ClassVar[Mapping[str, Any]] = {}

    @takes_options(TableOptions)
    def __init__(self, *, deuz_conn_id: str = "deuz_default", multiple_outputs: bool = True, **kwargs: Any) -> None:
        kwargs |= self.fixed_options
        # A DAG's defaults for its answers are not meant for its embeddings.
        for name in NOT_FOR_EMBEDDINGS if kwargs.get("embed") else ():
            if name in kwargs and kwargs[name] is kwargs["default_args"].get(name):
                del kwargs[name]
        check_at_parse(kwargs)
        given = {name: kwargs.pop(name) for name in TableOptions.model_fields if name in kwargs}
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        self.deuz_conn_id = deuz_conn_id
        for name in TableOptions.model_fields:
            value = given[name] if name in given else _default(TableOptions, name)
            # Airflow would leave the braces in a Path as they are.
            setattr(self, _ATTRIBUTES.get(name, name), str(value) if is_local_path(value) else value)

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:
        """Airflow stores these arguments whole, and builds the operator only when a mapped instance runs."""
        options = {name: value for name, value in kwargs.items() if name in TableOptions.model_fields}
        check_at_parse({**options, **cls.fixed_options})
        if "source" in kwargs:
            kwargs["source"] = sealed(kwargs["source"])
        return super().partial(**kwargs)

    @property
    def source(self) -> Any:
        return self._source

    @source.setter
    def source(self, source: Any) -> None:
        # Rendering assigns here too, which keeps an upstream task's rows out of the rendered fields.
        self._source = sealed(source)

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        """Under `render_template_as_native_obj`, Airflow reads plain text as Python too, so that "3.10" becomes 3.1."""
        rendered = super().render_template(content, *args, **kwargs)
        if not isinstance(content, str) or _is_template(content) or "{#" in content:
            return rendered
        # What Jinja does to line ends stays, since it is in the hashes of earlier runs.
        return rendered if isinstance(rendered, str) and rendered.split() == content.split() else content

    def table_options(self, context: Context) -> TableOptions:
        """The options, once Airflow has rendered them."""
        given = {name: getattr(self, _ATTRIBUTES.get(name, name)) for name in TableOptions.model_fields}
        for name in TEMPLATED:
            if isinstance(given[name], str) and given[name] == "None":  # how Jinja renders an unset parameter
                given[name] = None
        return TableOptions.check(given | {"source": self.given_source(context)})

    def given_source(self, context: Context) -> Any:
        if self.source is None:
            raise BatchError("`source` is None. If it is another task's output, have that task return a path or rows.")
        return self.source.source if isinstance(self.source, Sealed | Query) else self.source
