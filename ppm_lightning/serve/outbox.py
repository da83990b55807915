"""The alarms that the webhook has to deliver or has delivered, in the event store's table `ppm_alarms`."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import batched

from sqlalchemy import func, select
from sqlalchemy.dialects import postgresql, sqlite

from ppm_lightning.serve.store import ALARMS, CHUNK_SIZE, EventStore

_INSERT_ROWS = 500
_IS_PENDING = ALARMS.c.next_attempt_time.is_not(None)


@dataclass(frozen=True)
class Alarm:
    """A row of `ppm_alarms`. `body` is the JSON to post."""

    key: str
    id: str
    case_id: str
    body: str
    attempt_count: int = 0


class Outbox:
    """A queue that replicas share. Its transactions do not take PostgreSQL's advisory lock for events."""

    def __init__(self, store: EventStore) -> None:
        self._store = store

    def find_new_keys(self, keys: Iterable[str]) -> set[str]:
        """Return those of `keys` that no pending or delivered alarm has."""
        new_keys = set(keys)
        with self._store.connect() as connection:
            for chunk in batched(list(new_keys), CHUNK_SIZE):
                new_keys.difference_update(connection.scalars(select(ALARMS.c.key).where(ALARMS.c.key.in_(chunk))))
        return new_keys

    def add_alarms(self, alarms: list[Alarm]) -> None:
        """Queue `alarms` for delivery in their order. If another replica has added a key meanwhile, its alarm stays."""
        now = time.time()
        rows = [vars(alarm) | {"next_attempt_time": now + 1e-6 * index} for index, alarm in enumerate(alarms)]
        # Short transactions in key order: replicas cannot deadlock, and SQLite's event writes do not wait long.
        for chunk in batched(sorted(rows, key=lambda row: row["key"]), _INSERT_ROWS):
            with self._store.begin_transaction() as connection:
                dialect = sqlite if connection.dialect.name == "sqlite" else postgresql
                connection.execute(dialect.insert(ALARMS).values(chunk).on_conflict_do_nothing())

    def claim_alarm(self, lease_seconds: float) -> Alarm | None:
        """Return the alarm that has been due longest, if any. Other replicas skip it for `lease_seconds`."""
        now = time.time()
        is_due = ALARMS.c.next_attempt_time <= now
        with self._store.connect() as connection:  # An idle queue takes no write lock.
            key = connection.scalar(select(ALARMS.c.key).where(is_due).order_by(ALARMS.c.next_attempt_time).limit(1))
        if key is None:
            return None
        values = {"next_attempt_time": now + lease_seconds, "attempt_count": ALARMS.c.attempt_count + 1}
        columns = [ALARMS.c[field.name] for field in fields(Alarm)]
        with self._store.begin_transaction() as connection:
            update = ALARMS.update().where(ALARMS.c.key == key, is_due).values(values).returning(*columns)
            row = connection.execute(update).first()
        return None if row is None else Alarm(*row)

    def mark_delivered(self, alarm: Alarm) -> None:
        self._update_pending(alarm, next_attempt_time=None, body=None)

    def schedule_retry(self, alarm: Alarm, delay_seconds: float) -> None:
        self._update_pending(alarm, next_attempt_time=time.time() + delay_seconds)

    def count_pending(self) -> int:
        with self._store.connect() as connection:
            return connection.execute(select(func.count()).where(_IS_PENDING)).scalar_one()

    def _update_pending(self, alarm: Alarm, **values: float | None) -> None:
        with self._store.begin_transaction() as connection:
            update = ALARMS.update().where(ALARMS.c.key == alarm.key, ALARMS.c.id == alarm.id, _IS_PENDING)
            connection.execute(update.values(values))
