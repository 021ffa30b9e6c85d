"""Refuses a job that can't be distilled, before anything is sent."""

from importlib.util import find_spec

import pyarrow as pa

from deuz_airflow.core.errors import BatchError
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.distill_types import Distill
from deuz_airflow.table.sources.column_names import find_column


def check_distill(kind: AnswerKind) -> None:
    if kind.schema is None:
        raise BatchError(
            "`distill` needs an output_schema of enums and booleans, since a classifier only picks labels."
        )
    for name, shape in kind.schema.parsed_outline.as_object.fields.items():
        if not (shape.enum or shape.kind == "boolean"):
            raise BatchError(
                f"`distill` can't answer the field {name!r}, since a classifier only picks among labels. Make it an "
                "enum or a boolean, or remove it."
            )
    if find_spec("sklearn") is None:
        raise BatchError("`distill` needs scikit-learn. Install deuz-airflow[distill].", "unsupported")


def features_column(wish: Distill | None, source: pa.Schema) -> str | None:
    if not (wish and wish.features and source.names):
        return None
    kind = source.field(name := find_column(wish.features, source.names)).type
    items = kind.value_type if pa.types.is_list(kind) or pa.types.is_large_list(kind) else kind
    if items is kind or not (pa.types.is_floating(items) or pa.types.is_integer(items)):
        raise BatchError(
            f"The column {name!r} holds {kind}, and `features` needs lists of numbers, as embed_table writes them. "
            "Leave it out to learn from the prompts' words."
        )
    return name
