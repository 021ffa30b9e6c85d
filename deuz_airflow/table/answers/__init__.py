"""Answers as they are stored, and as the typed columns that they become."""

from deuz_airflow.core.schemas.output import OutputSchema
from deuz_airflow.table.answers.kind import AnswerKind
from deuz_airflow.table.answers.structured import StructuredAnswers
from deuz_airflow.table.answers.vectors import VectorAnswers
from deuz_airflow.table.options import LiveOptions


def answer_kind(options: LiveOptions) -> AnswerKind:
    if options.embed:
        return VectorAnswers()
    return AnswerKind() if options.output_schema is None else StructuredAnswers(OutputSchema(options.output_schema))
