"""Stores in the user's own SQLite or PostgreSQL database, which many workers can share."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import sqlalchemy as sa

from ..clock import WALL_CLOCK, Clock
from ..errors import BatchError
from ..jobs import BatchJob
from ..records import Records, Reservation, Rows, Scope
from .base import BudgetStore, T
from .database import Database

# Amounts live inside JSON records, whose integers are exact at any size. A BIGINT of picodollars ends at $9 million.
_budget_tables = sa.MetaData()
_scopes = sa.Table(
    "deuz_budget_scopes",
    _budget_tables,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("record", sa.Text, nullable=False),
)
_reservations = sa.Table(
    "deuz_budget_reservations",
    _budget_tables,
    sa.Column("token", sa.Text, primary_key=True),
    sa.Column("outstanding", sa.Boolean, nullable=False, index=True),
    sa.Column("record", sa.Text, nullable=False),
    sa.Column("marks", sa.LargeBinary, nullable=False),
    sa.Column("holds", sa.LargeBinary, nullable=False),
)

_job_tables = sa.MetaData()
_jobs = sa.Table(
    "deuz_jobs",
    _job_tables,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("submitted_at", sa.Double, nullable=False),
    sa.Column("pending", sa.Boolean, nullable=False, index=True),
    sa.Column("record", sa.Text, nullable=False),
)


class _SqlRecords:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def scopes(self, names: Iterable[str] | None = None) -> list[Scope]:
        return self._select(_scopes, Scope, sa.true() if names is None else _scopes.c.name.in_(list(names)))

    def put_scope(self, scope: Scope) -> None:
        _put(self._connection, _scopes.c.name, name=scope.name, record=msgspec.json.encode(scope).decode())

    def reservation(self, token: str) -> Reservation | None:
        return next(iter(self._select(_reservations, Reservation, _reservations.c.token == token)), None)

    def outstanding(self) -> list[Reservation]:
        return self._select(_reservations, Reservation, _reservations.c.outstanding)

    def rows(self, token: str) -> Rows:
        query = sa.select(_reservations.c.holds, _reservations.c.marks).where(_reservations.c.token == token)
        return Rows(*self._connection.execute(query).one())

    def add_reservation(self, reservation: Reservation, rows: Rows) -> None:
        _put(self._connection, _reservations.c.token, holds=rows.holds, **self._changing_columns(reservation, rows))

    def update_reservation(self, reservation: Reservation, rows: Rows) -> None:
        emptied = {} if rows.holds else {"holds": b""}
        _put(self._connection, _reservations.c.token, **emptied, **self._changing_columns(reservation, rows))

    @staticmethod
    def _changing_columns(reservation: Reservation, rows: Rows) -> dict[str, Any]:
        return {
            "token": reservation.token,
            "outstanding": reservation.is_outstanding,
            "record": msgspec.json.encode(reservation).decode(),
            "marks": rows.marks,
        }

    def _select(self, table: sa.Table, kind: type[T], condition: sa.ColumnElement[bool]) -> list[T]:
        records = self._connection.scalars(sa.select(table.c.record).where(condition))
        try:
            return [msgspec.json.decode(record, type=kind) for record in records]
        except msgspec.DecodeError as error:
            message = f"A record in {table.name} can't be read ({error}). Restore the table from a backup."
            raise BatchError(message, "store", retryable=False) from None


class SqlBudgetStore(BudgetStore):
    """Shares scopes between all processes that reach the database at `url`, a SQLAlchemy URL."""

    def __init__(self, url: str | sa.URL, *, clock: Clock = WALL_CLOCK) -> None:
        super().__init__(clock=clock)
        self._database = Database(url, "budget", _budget_tables, version=1, clock=clock)

    def __repr__(self) -> str:
        return f"SqlBudgetStore({self._database.name!r})"

    def write(self, work: Callable[[Records], T]) -> T:
        return self._database.run(lambda connection: work(_SqlRecords(connection)), write=True)

    def read(self, work: Callable[[Records], T]) -> T:
        return self._database.run(lambda connection: work(_SqlRecords(connection)), write=False)


class SqlJobStore:
    """Keeps jobs in the database at `url`, a SQLAlchemy URL."""

    def __init__(self, url: str | sa.URL, *, clock: Clock = WALL_CLOCK) -> None:
        self._database = Database(url, "job", _job_tables, version=1, clock=clock)

    def __repr__(self) -> str:
        return f"SqlJobStore({self._database.name!r})"

    def put(self, job: BatchJob) -> None:
        columns = {"submitted_at": job.submitted_at.timestamp(), "pending": not job.closed_at, "record": job.to_json()}
        self._database.run(lambda connection: _put(connection, _jobs.c.id, id=job.id, **columns), write=True)

    def get(self, job_id: str) -> BatchJob | None:
        return next(iter(self._select(_jobs.c.id == job_id)), None)

    def _select(self, condition: sa.ColumnElement[bool]) -> list[BatchJob]:
        query = sa.select(_jobs.c.record).where(condition).order_by(_jobs.c.submitted_at, _jobs.c.id)
        records = self._database.run(lambda connection: connection.scalars(query).all(), write=False)
        return [BatchJob.from_json(record) for record in records]

    def list(self, *, pending: bool = False) -> list[BatchJob]:
        return self._select(_jobs.c.pending if pending else sa.true())

    def delete(self, job_id: str) -> None:
        self._database.run(
            lambda connection: connection.execute(_jobs.delete().where(_jobs.c.id == job_id)), write=True
        )


def _put(connection: sa.Connection, key: sa.Column[str], **values: Any) -> None:
    """Update or insert a row. Writers hold the lock, so the two statements can't race."""
    if not connection.execute(key.table.update().where(key == values[key.name]).values(values)).rowcount:
        connection.execute(key.table.insert().values(values))
