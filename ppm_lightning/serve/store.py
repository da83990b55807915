"""The acknowledged events, in SQLite or PostgreSQL.

`ppm_events` has a row per event. `ppm_cases` has a row per case that was ever stored, with the revision of its last
change. Writers are serialized across replicas, and each transaction takes the next revision. So a reader that fetches
the cases above its last revision misses no insertion, correction or deletion. `ppm_alarms` is the `Outbox`'s.
"""

import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any

import sqlalchemy
from sqlalchemy import BigInteger, Column, Double, Index, Table, Text, func, select

from ppm_lightning.errors import UserError
from ppm_lightning.logs.database import parse_url, redact_password, translate_database_errors
from ppm_lightning.logs.options import MAX_CASE_LENGTH
from ppm_lightning.serve.merging import EventRecord, compute_digests, deduplicate_events, group_events, match_events

LOCK_TIMEOUT_SECONDS = 5
IDLE_TIMEOUT_SECONDS = 10
"""PostgreSQL ends a write transaction whose client is silent for this long, which releases the advisory lock."""
ADVISORY_LOCK_KEY = zlib.crc32(b"ppm_events")
_CONNECT_TIMEOUT_SECONDS = 5
CHUNK_SIZE = 5000

_METADATA = sqlalchemy.MetaData()
# PostgreSQL's B-tree cannot index a text of more than about 2,700 bytes, so `case_id` has hash indexes.
_EVENTS = Table(
    "ppm_events",
    _METADATA,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("activity", Text, nullable=False),
    Column("unix_microseconds", BigInteger, nullable=False),
    Column("resource", Text, nullable=False),
    Column("attributes", Text, nullable=False),
    Index("ppm_events_case_id", "case_id", postgresql_using="hash"),
)
_CASES = Table(
    "ppm_cases",
    _METADATA,
    Column("number", BigInteger, primary_key=True, autoincrement=False),
    Column("case_id", Text, nullable=False),
    Column("revision", BigInteger, nullable=False, index=True),
    Column("import_digests", Text),  # JSON: `compute_digests` of the case's rows in the last imported log.
    Index("ppm_cases_case_id", "case_id", postgresql_using="hash"),
)
ALARMS = Table(
    "ppm_alarms",
    _METADATA,
    Column("key", Text, primary_key=True),  # A hash of the alarm's type and `case_id`.
    Column("id", Text, nullable=False),
    Column("case_id", Text, nullable=False),
    Column("body", Text),  # NULL once it is delivered, like `next_attempt_time`.
    Column("attempt_count", BigInteger, nullable=False),
    Column("next_attempt_time", Double, index=True),  # Unix seconds.
    Index("ppm_alarms_case_id", "case_id", postgresql_using="hash"),
)
_SELECT_REVISION = select(func.coalesce(func.max(_CASES.c.revision), 0))
_SELECT_EVENTS = (
    select(_CASES.c.number, *list(_EVENTS.columns)[1:])
    .join_from(_CASES, _EVENTS, _CASES.c.case_id == _EVENTS.c.case_id)
    .order_by(_CASES.c.number, _EVENTS.c.unix_microseconds, _EVENTS.c.number)
)
_KEYS: sqlalchemy.BindParameter = sqlalchemy.bindparam("keys", expanding=True)
_SELECT_EVENTS_BY_NUMBER = _SELECT_EVENTS.where(_CASES.c.number.in_(_KEYS))
_SELECT_EVENTS_BY_ID = _SELECT_EVENTS.where(_CASES.c.case_id == sqlalchemy.bindparam("case_id"))


class StorageError(UserError):
    """The database is unreachable, a lock has timed out, or a statement has failed."""


@dataclass
class WriteCounts:
    """The numbers of events that a write has inserted, corrected and deleted."""

    new: int = 0
    updated: int = 0
    deleted: int = 0


class StoreReader:
    """Queries in one transaction, which all see the same state of the store.

    An event row is `(case number, case_id, activity, unix_microseconds, resource, attributes as JSON)`. Rows are
    ordered by case number, time and arrival.
    """

    def __init__(self, connection: sqlalchemy.Connection) -> None:
        self._connection = connection

    def get_revision(self) -> int:
        return self._connection.execute(_SELECT_REVISION).scalar_one()

    def count_events(self) -> int:
        return self._connection.execute(select(func.count()).select_from(_EVENTS)).scalar_one()

    def list_changed_cases(self, after_revision: int) -> list[int]:
        """Return the ascending numbers of the cases that have changed, including deleted ones."""
        return sorted(self._connection.scalars(select(_CASES.c.number).where(_CASES.c.revision > after_revision)))

    def list_newest_cases(self, count: int) -> list[int]:
        """Return the ascending numbers of the last `count` cases that have events."""
        has_events = sqlalchemy.exists().where(_EVENTS.c.case_id == _CASES.c.case_id)
        query = select(_CASES.c.number).where(has_events).order_by(_CASES.c.number.desc()).limit(count)
        return sorted(self._connection.scalars(query))

    def read_case(self, case_id: str) -> Sequence[Sequence]:
        if "\0" in case_id:  # PostgreSQL rejects the parameter, and no stored id has a NUL.
            return []
        return self._connection.execute(_SELECT_EVENTS_BY_ID, {"case_id": case_id}).all()

    def read_cases(self, case_numbers: Iterable[int]) -> Iterator[Sequence[Sequence]]:
        """Yield non-empty chunks of event rows, which never split a case. `case_numbers` must be ascending."""
        for numbers in batched(case_numbers, CHUNK_SIZE):
            if rows := self._connection.execute(_SELECT_EVENTS_BY_NUMBER, {"keys": numbers}).all():
                yield rows


class EventStore:
    """The database. Each write is atomic, and durable when it returns."""

    def __init__(self, address: str) -> None:
        self.address, self._url = redact_password(address), parse_url(address, read_only=False)
        self._is_sqlite = self._url.get_backend_name() == "sqlite"
        if not self._is_sqlite and self._url.get_backend_name() != "postgresql":
            raise UserError(f"`storage` must be sqlite:///FILE or postgresql://user@host/database; got {self.address}.")
        options: dict[str, Any] = {"connect_args": {"timeout": LOCK_TIMEOUT_SECONDS}}
        if not self._is_sqlite:
            timeouts = {"connect_timeout": _CONNECT_TIMEOUT_SECONDS, "tcp_user_timeout": 1000 * IDLE_TIMEOUT_SECONDS}
            options = {"connect_args": timeouts, "pool_pre_ping": True, "isolation_level": "READ COMMITTED"}
        with translate_database_errors(self._url, StorageError):
            # The request threads bound the number of connections, so none has to wait for the pool.
            self._engine = sqlalchemy.create_engine(self._url, max_overflow=-1, **options)
        with self.connect() as connection:
            if self._is_sqlite:  # In WAL mode, readers do not wait for the writer.
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            is_current = all(map(sqlalchemy.inspect(connection).has_table, _METADATA.tables))
        if not is_current:
            # Replicas that start together wait for the one that migrates.
            with self._begin_write(timeout_factor=60) as connection:
                _create_or_migrate(connection)

    @contextmanager
    def open_reader(self) -> Iterator[StoreReader]:
        with self.connect() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            yield StoreReader(connection)

    def add_events(self, events: list[EventRecord]) -> WriteCounts:
        """Insert the new events, and apply the values of the others to the stored events that they match."""
        events = deduplicate_events(events)
        with self._change_cases(event.case_id for event in events) as change:
            change.apply(events, match_events(events, change.stored_events))
        return change.counts

    def replace_case(self, case_id: str, events: list[EventRecord]) -> WriteCounts:
        """Make `events` the case's only events. With none, the case and its alarms are deleted."""
        with self._change_cases([case_id]) as change:
            if not events:
                change.delete_alarms()
            change.delete_stored_events()
            change.apply(events, {})
        return change.counts

    def import_events(self, events: list[EventRecord]) -> WriteCounts:
        """As `add_events`, but repeated rows are distinct events, and each chunk of cases is a transaction.

        A row that the previous import had is not inserted again, and updates its event only if the row has changed.
        So a restart with the same log reverts no correction or deletion.
        """
        totals: Counter[str] = Counter()
        for cases in batched(group_events(events, lambda event: event.case_id).items(), CHUNK_SIZE // 10):
            digests = {case_id: compute_digests(rows) for case_id, rows in cases}
            with self._change_cases(digests) as change:
                matches = match_events([row for _, rows in cases for row in rows], change.stored_events)
                changed_rows = []
                for case_id, rows in cases:
                    previous = change.swap_import_digests(case_id, dict(digests[case_id]))
                    for row, (identity, content) in zip(rows, digests[case_id], strict=True):
                        if identity not in previous or (row in matches and previous[identity] != content):
                            changed_rows.append(row)
                change.apply(changed_rows, matches)
            totals.update(vars(change.counts))
        return WriteCounts(**totals)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[sqlalchemy.Connection]:
        with translate_database_errors(self._url, StorageError), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def begin_transaction(self, timeout_factor: int = 1) -> Iterator[sqlalchemy.Connection]:
        """Open a durable transaction with the lock and idle timeouts."""
        with self.connect() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("PRAGMA synchronous = FULL")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                timeouts = {
                    "lock_timeout": LOCK_TIMEOUT_SECONDS,
                    "idle_in_transaction_session_timeout": IDLE_TIMEOUT_SECONDS,
                }
                settings = (func.set_config(name, f"{timeout_factor * x}s", True) for name, x in timeouts.items())
                connection.execute(select(*settings))
            yield connection
            connection.commit()

    @contextmanager
    def _begin_write(self, timeout_factor: int = 1) -> Iterator[sqlalchemy.Connection]:
        """Open a transaction that excludes all other writers of events."""
        with self.begin_transaction(timeout_factor) as connection:
            if not self._is_sqlite:
                connection.execute(select(func.pg_advisory_xact_lock(sqlalchemy.cast(ADVISORY_LOCK_KEY, BigInteger))))
            yield connection

    @contextmanager
    def _change_cases(self, case_ids: Iterable[str]) -> Iterator["_CaseChange"]:
        with self._begin_write() as connection:
            change = _CaseChange(connection, list(dict.fromkeys(case_ids)))
            yield change
            change.write_cases()


class _CaseChange:
    """One write transaction on some cases.

    Attributes:
        stored_events: The events that the cases had at its start.
    """

    def __init__(self, connection: sqlalchemy.Connection, case_ids: list[str]) -> None:
        self._connection, self._case_ids, self.counts = connection, case_ids, WriteCounts()
        self._cases = {row.case_id: row for row in self._select_rows(_CASES)}
        self._import_digests = {case_id: row.import_digests for case_id, row in self._cases.items()}
        self._changed_ids: set[str] = set()
        self.stored_events = [
            EventRecord(case_id, activity, time, _decode_values(resource, attributes), number)
            for number, case_id, activity, time, resource, attributes in self._select_rows(_EVENTS)
        ]

    def delete_stored_events(self) -> None:
        self._connection.execute(_EVENTS.delete().where(_EVENTS.c.case_id.in_(self._case_ids)))
        self._changed_ids.update(event.case_id for event in self.stored_events)
        self.counts.deleted, self.stored_events = len(self.stored_events), []

    def delete_alarms(self) -> None:
        self._connection.execute(ALARMS.delete().where(ALARMS.c.case_id.in_(self._case_ids)))

    def swap_import_digests(self, case_id: str, digests: dict[str, str]) -> dict[str, str]:
        """Record the digests of a case's imported rows, and return those of earlier imports."""
        previous = json.loads(self._import_digests.get(case_id) or "{}")
        if previous | digests != previous:
            self._import_digests[case_id] = json.dumps(previous | digests, separators=(",", ":"))
            self._changed_ids.add(case_id)
        return previous

    def apply(self, events: list[EventRecord], matches: dict[EventRecord, EventRecord]) -> None:
        """Update the stored event that each of `events` matches, and insert the events that match none."""
        new = [event for event in events if event not in matches]
        updated = [
            replace(stored, values=stored.values | event.values)
            for event in events
            if (stored := matches.get(event)) and not event.values.items() <= stored.values.items()
        ]
        lengths = Counter(event.case_id for event in self.stored_events + new)
        if too_long := [event.case_id for event in new if lengths[event.case_id] > MAX_CASE_LENGTH]:
            raise UserError(
                f"Case {too_long[0]!r} would have {lengths[too_long[0]]:,} events; the limit is {MAX_CASE_LENGTH:,}."
            )
        numbers = [event.number for event in updated] + list(self._allocate_numbers(_EVENTS, len(new)))
        rows = [
            (number, *event.key, *_encode_values(event.values))
            for number, event in zip(numbers, updated + new, strict=True)
        ]
        self._upsert_rows(_EVENTS, rows)
        self._changed_ids.update(event.case_id for event in updated + new)
        self.counts.new, self.counts.updated = len(new), len(updated)

    def write_cases(self) -> None:
        """Give the changed cases the next revision."""
        changed_ids = [case_id for case_id in self._case_ids if case_id in self._changed_ids]
        new_numbers = iter(self._allocate_numbers(_CASES, len(changed_ids)))
        revision = StoreReader(self._connection).get_revision() + 1
        rows = [
            (self._cases[x].number if x in self._cases else next(new_numbers), x, revision, self._import_digests.get(x))
            for x in changed_ids
        ]
        self._upsert_rows(_CASES, rows)

    def _select_rows(self, table: Table) -> list[sqlalchemy.Row]:
        """Return the rows of this transaction's cases. Those of one case are ordered by `number`."""
        query = select(table).where(table.c.case_id.in_(_KEYS)).order_by(table.c.number)
        chunks = batched(self._case_ids, CHUNK_SIZE)
        return [row for case_ids in chunks for row in self._connection.execute(query, {"keys": case_ids}).all()]

    def _allocate_numbers(self, table: Table, count: int) -> range:
        first = (self._connection.scalar(select(func.max(table.c.number))) or 0) + 1
        return range(first, first + count)

    def _upsert_rows(self, table: Table, rows: list[tuple]) -> None:
        if not rows:
            return
        names = table.columns.keys()
        assignments = ", ".join(f"{name} = excluded.{name}" for name in names[1:])
        parameters: Any = rows
        source = f"VALUES ({', '.join('?' * len(names))})"
        if self._connection.dialect.name == "postgresql":
            # One statement: psycopg's executemany opens a pipeline, during which the idle timeout does not apply.
            parameters = tuple(map(list, zip(*rows, strict=True)))
            source = f"SELECT * FROM unnest({', '.join(f'%b::{column.type}[]' for column in table.columns)})"
        statement = f"INSERT INTO {table.name} ({', '.join(names)}) {source} ON CONFLICT (number) DO UPDATE SET "
        self._connection.exec_driver_sql(statement + assignments, parameters)


def _encode_values(values: dict[str, str]) -> tuple[str, str]:
    """Return the `resource` and `attributes` columns."""
    attributes = dict(values)
    resource = attributes.pop("resource", "")
    return resource, json.dumps(attributes) if attributes else "{}"


def _decode_values(resource: str, attributes: str) -> dict[str, str]:
    values = {} if attributes == "{}" else json.loads(attributes)
    return values | {"resource": resource} if resource else values


def _create_or_migrate(connection: sqlalchemy.Connection) -> None:
    """Create the tables, or migrate format 1: `ppm_events` with a unique `fingerprint` column, and no `ppm_cases`."""
    inspector = sqlalchemy.inspect(connection)
    if not inspector.has_table(_EVENTS.name):
        _METADATA.drop_all(connection)  # Their rows would suppress the next import, and the alarms of its cases.
    elif not inspector.has_table(_CASES.name):
        from alembic.migration import MigrationContext
        from alembic.operations import Operations

        # Without this column, the inserts of a replica that has not been upgraded fail instead of going unnoticed.
        with Operations(MigrationContext.configure(connection)).batch_alter_table(_EVENTS.name) as events:
            events.drop_column("fingerprint")
        for index in _EVENTS.indexes:
            index.create(connection)
        _CASES.create(connection)
        number = func.row_number().over(order_by=func.min(_EVENTS.c.number))
        cases = select(number, _EVENTS.c.case_id, sqlalchemy.literal(1)).group_by(_EVENTS.c.case_id)
        connection.execute(_CASES.insert().from_select(["number", "case_id", "revision"], cases))
    _METADATA.create_all(connection)
