"""`deuz embed`."""

from functools import partial
from typing import Any

from deuz_airflow.cli import run
from deuz_airflow.cli.console import AsJson, BaseUrl
from deuz_airflow.cli.options import Query, Source, Target, with_table_options
from deuz_airflow.table.options import NOT_FOR_EMBEDDINGS


@partial(with_table_options, without=["embed", *NOT_FOR_EMBEDDINGS])
def command(
    source: Source, output: Target, query: Query = None, base_url: BaseUrl = None, as_json: AsJson = False, **flags: Any
) -> None:
    """Give each row's prompt a vector of unit length, and write the table as Parquet with a column `embedding`.

    Keys, interruptions and JSON work as they do for `deuz run`.
    """
    run.command(source, output, query, base_url, as_json, **flags, embed=True)
