"""Turns whatever a user gives as `source` into Arrow batches of one schema."""

from deuz_airflow.table.sources.reader import Source, open_source

__all__ = ["Source", "open_source"]
