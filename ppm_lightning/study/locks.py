"""Named locks that are released when their holder dies, so that no heartbeat timeout is needed."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import sqlalchemy

_PING_INTERVAL_SECONDS = 10
_TRY_LOCK = "SELECT pg_try_advisory_lock(:n)"


class Locks(ABC):
    def __init__(self) -> None:
        self._held: set[int] = set()

    def try_acquire(self, name: str) -> bool:
        """Acquire the lock without blocking. Return False if any process, including this one, holds it."""
        lock_id = _hash_name(name)
        if lock_id in self._held or not self._try_acquire(lock_id):
            return False
        self._held.add(lock_id)
        return True

    def release(self, name: str) -> None:
        self._held.remove(_hash_name(name))
        self._release(_hash_name(name))

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        while not self.try_acquire(name):
            time.sleep(0.05)
        try:
            yield
        finally:
            self.release(name)

    def renew(self) -> None:  # noqa: B027
        """Keep the held locks alive. Called about once a second while trials run."""

    @abstractmethod
    def _try_acquire(self, lock_id: int) -> bool: ...

    @abstractmethod
    def _release(self, lock_id: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class FileLocks(Locks):
    """Operating system locks on files next to a SQLite database."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._directory = directory
        self._files: dict[int, filelock.BaseFileLock] = {}

    def _try_acquire(self, lock_id: int) -> bool:
        lock = filelock.FileLock(self._directory / f"{lock_id:x}")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            return False
        self._files[lock_id] = lock
        return True

    def _release(self, lock_id: int) -> None:
        self._files.pop(lock_id).release()

    def close(self) -> None:
        for lock_id in list(self._files):
            self._release(lock_id)


class AdvisoryLocks(Locks):
    """PostgreSQL advisory locks on one connection. They are reacquired after a reconnect."""

    def __init__(self, url: sqlalchemy.URL) -> None:
        super().__init__()
        self._engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)
        self._connect()

    def renew(self) -> None:
        if time.monotonic() > self._last_used + _PING_INTERVAL_SECONDS:
            self._execute("SELECT 1")

    def _try_acquire(self, lock_id: int) -> bool:
        return self._execute(_TRY_LOCK, n=lock_id)

    def _release(self, lock_id: int) -> None:
        self._execute("SELECT pg_advisory_unlock(:n)", n=lock_id)

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> None:
        self._connection, self._last_used = self._engine.connect(), time.monotonic()
        # With the default keepalives, the server takes hours to detect a vanished client.
        for setting in ("tcp_keepalives_idle = 60", "tcp_keepalives_interval = 10", "tcp_keepalives_count = 6"):
            self._connection.execute(sqlalchemy.text(f"SET {setting}"))
        for lock_id in self._held:  # If another process now holds one, it fails our trial and reruns it.
            self._connection.execute(sqlalchemy.text(_TRY_LOCK), {"n": lock_id})

    def _execute(self, query: str, **values: int) -> bool:
        self._last_used = time.monotonic()
        try:
            return bool(self._connection.scalar(sqlalchemy.text(query), values))
        except sqlalchemy.exc.DBAPIError as error:
            if not error.connection_invalidated:
                raise
        self._connection.close()
        self._connect()
        return bool(self._connection.scalar(sqlalchemy.text(query), values))


def _hash_name(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8]) >> 1
