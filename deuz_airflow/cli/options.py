"""Gives a command one flag for each field of `TableOptions`, so that they are listed only there."""

import inspect
from collections.abc import Callable, Collection, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from deuz_airflow.cli.option_values import read_object, read_prices, read_schema, read_shared_budget
from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.options import TableOptions
from deuz_airflow.table.sources.sql_source import SqlSource

Command = TypeVar("Command", bound=Callable[..., None])

Source = Annotated[
    str, typer.Argument(metavar="SOURCE", help="A file, folder or glob, or with --query a database URL.")
]
Query = Annotated[str | None, typer.Option(metavar="SQL", help="Send the rows of this query on the database SOURCE.")]
Target = Annotated[str, typer.Argument(metavar="OUTPUT", help="The Parquet file to write.")]

_FIRST = ["model", "prompt", "prompt_file", "instructions", "output_schema", "budget_usd", "limit", "sample"]
_ALIASES = {"model": ["-m"], "prompt": ["-p"], "output_schema": ["--schema"]}
_READERS: dict[str, tuple[str, Callable[[str], object]]] = {
    "output_schema": ("FILE.py:CLASS|MODULE:CLASS|JSON", read_schema),
    "shared_budget": ("JSON", read_shared_budget),
    "prices": ("JSON|FILE", read_prices),
    **dict.fromkeys(["vars", "provider_options", "capabilities", "distill"], ("JSON", read_object)),
}
_METAVARS: dict[object, str] = {int: "N", float: "NUMBER"}


def with_table_options(command: Command, without: Collection[str] = ()) -> Command:
    """Show Typer the flags in place of the command's `**flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    fields = TableOptions.model_fields
    names = [name for name in dict.fromkeys([*_FIRST, *fields]) if name not in ("source", "output_path", *without)]
    parameters = [*own, *(_parameter(name, fields[name]) for name in names)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def table_options(source: str, query: str | None, output: str | None, flags: dict[str, Any]) -> TableOptions:
    """Flags arrive as text. `TableOptions` converts and validates them, as it does for every other caller."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given.keys() & _READERS.keys():
        try:
            given[name] = _READERS[name][1](given[name])
        except BatchError as error:
            raise BatchError(f"{_flag(name)}: {error}") from error
    return TableOptions.check({"source": SqlSource(source, query) if query else source, "output_path": output, **given})


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = list(_alternatives(field.annotation))
    names, description = [_flag(name), *_ALIASES.get(name, [])], field.description
    shown: Any = str | None
    if kinds == [bool]:
        shown, names = bool | None, [f"{_flag(name)}/--no-{_flag(name)[2:]}" if field.default else _flag(name)]
    elif get_origin(kinds[0]) is list:
        shown, kinds, description = list[str] | None, list(get_args(kinds[0])), f"{description} Can be repeated."
    if not field.is_required() and not field.default_factory and field.default:
        description = f"{description} [default: {'on' if field.default is True else field.default}]"
    option = typer.Option(*names, help=description, metavar=_READERS[name][0] if name in _READERS else _metavar(kinds))
    default = inspect.Parameter.empty if field.is_required() else None
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[shown, option])


def _alternatives(annotation: Any) -> Iterator[Any]:
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return (member for member in members if member is not NoneType)


def _metavar(kinds: list[Any]) -> str:
    if any(get_origin(kind) is Literal for kind in kinds):
        return "|".join(choice for kind in kinds for choice in _choices(kind))
    return _METAVARS.get(kinds[0], "TEXT")


def _choices(kind: Any) -> list[str]:
    if get_origin(kind) is Literal:
        return [str(choice).lower() for choice in get_args(kind)]
    return ["true", "false"] if kind is bool else [_METAVARS[get_args(kind)[0]]]
