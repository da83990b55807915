"""A study's Optuna storage, in SQLite or PostgreSQL."""

import gc
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import optuna
import sqlalchemy
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial

from ppm_lightning.atomic_io import write_text
from ppm_lightning.errors import UserError
from ppm_lightning.formatting import format_values
from ppm_lightning.study import migration
from ppm_lightning.study.locks import AdvisoryLocks, FileLocks, Locks
from ppm_lightning.training.options import as_list

FORMAT = 2
POINTER_FILE = "study.json"
"""The file in an output directory that names its study and storage, for `ppm report`."""


class Storage:
    """A study in an Optuna database.

    Attributes:
        record: The Optuna study `name`, whose attributes hold the format and the setup. The trials are in Optuna
            studies `name/...`, one for each set of trials whose objectives are comparable.
    """

    def __init__(self, url: sqlalchemy.URL, name: str, locks: Locks, create: bool) -> None:
        self.url, self.name, self.locks = url, name, locks
        self._studies: dict[str, optuna.Study] = {}
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with locks.lock("schema"):
            # A server or firewall may close a connection that is idle during a long trial.
            self.database = RDBStorage(url.render_as_string(hide_password=False), {"pool_pre_ping": True})
            if not create and name not in (names := optuna.get_all_study_names(self.database)):
                choices = [root for root in names if not any(root.startswith(f"{other}/") for other in names)]
                raise UserError(
                    f"The storage has no study {name!r}. Set `name` to one of: {format_values(choices) or 'none'}."
                )
            self.record = optuna.create_study(storage=self.database, study_name=name, load_if_exists=True)
        with locks.lock(f"format of {name}"):
            stored_format = self.record.user_attrs.get("format")
            if stored_format and stored_format > FORMAT:
                raise UserError(f"The study {name!r} has a newer format. Upgrade ppm_lightning to open it.")
            if stored_format == 1:
                migration.migrate_study(self.record, self.open_study)
            if stored_format != FORMAT:
                self.record.set_user_attr("format", FORMAT)

    @property
    def address(self) -> str:
        """The URL without its password."""
        url = self.url
        redacted = sqlalchemy.URL.create(
            url.drivername, url.username, None, url.host, url.port, url.database, url.query
        )
        return redacted.difference_update_query(["password", "sslpassword"]).render_as_string()

    def open_study(self, name: str) -> optuna.Study:
        """Open or create the Optuna study `self.name/name`. Instances are reused, since they cache finished trials."""
        if name not in self._studies:
            self._studies[name] = optuna.create_study(
                storage=self.database,
                study_name=f"{self.name}/{name}",
                sampler=optuna.samplers.RandomSampler(),
                load_if_exists=True,
            )
        return self._studies[name]

    def load_trials(self) -> list[FrozenTrial]:
        prefix = f"{self.name}/"
        names = [name for name in optuna.get_all_study_names(self.database) if name.startswith(prefix)]
        trials = []
        for name in names:
            with _disable_gc():
                trials += self.open_study(name.removeprefix(prefix)).get_trials(deepcopy=False)
        return [migration.upgrade_trial(trial) for trial in trials]

    def get_or_set(self, key: str, value: Any) -> Any:
        """Return the stored value of `key`, storing `value` first if there is none."""
        with self.locks.lock("settings"):
            if key not in self.record.user_attrs:
                self.record.set_user_attr(key, value)
            return self.record.user_attrs[key]

    def require_unchanged(self, key: str, settings: dict[str, Any]) -> None:
        """Store `settings` under `key` if it is new. Otherwise raise UserError if they differ from the stored ones."""
        check_unchanged(key, self.get_or_set(key, settings), settings)

    def write_pointer(self, directory: Path) -> None:
        address = None if self.url == _get_default_url(directory) else self.address
        write_text(directory / POINTER_FILE, json.dumps({"name": self.name, "storage": address}))


def find_changed_keys(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return the keys of `stored` whose values differ in `current`, compared after a JSON round trip."""
    stored, current = json.loads(json.dumps([stored, current]))
    return [name for name in stored if as_list(current.get(name)) != as_list(stored[name])]


def check_unchanged(key: str, stored: dict[str, Any], current: dict[str, Any]) -> None:
    if changed := find_changed_keys(stored, current):
        differences = "; ".join(f"{name} was {stored[name]}, is {current.get(name)}" for name in changed[:4])
        raise UserError(
            f"This study began with another {key} ({differences}), and its results would not be comparable."
            "\nUndo the change, or begin a new study with another `output`, or another 'name' in its file."
        )


@contextmanager
def open_storage(directory: Path, address: str | None, name: str, create: bool = True) -> Iterator[Storage]:
    """Open the storage at `address`, or SQLite in `directory`. Database errors become password-free UserErrors."""
    try:
        url = sqlalchemy.make_url(address) if address else _get_default_url(directory)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise UserError("`storage` takes a URL such as postgresql://user@host/database.") from None
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if "@" in (url.host or ""):
        raise UserError("Write an @ in the password of `storage` as %40, or give the password in PGPASSWORD.")
    try:
        with closing(_create_locks(url)) as locks:
            yield Storage(url, name, locks, create)
    except (sqlalchemy.exc.SQLAlchemyError, StorageInternalError) as error:
        cause = error.__cause__ if isinstance(error, StorageInternalError) else error
        reason = str(getattr(cause, "orig", None) or cause).strip().splitlines()[0]
        raise UserError(
            f"The study's storage failed: {reason}\nOnce it works, the same command resumes the study."
        ) from None


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, which would repeatedly scan the many long-lived objects of loaded trials."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.collect(0)
            gc.enable()


def _get_default_url(directory: Path) -> sqlalchemy.URL:
    return sqlalchemy.URL.create("sqlite", database=str(directory.absolute() / "study.db"))


def _create_locks(url: sqlalchemy.URL) -> Locks:
    if url.get_backend_name() == "postgresql":
        try:
            return AdvisoryLocks(url)
        except ImportError as error:
            raise UserError(f"PostgreSQL needs its driver ({error}): pip install 'psycopg[binary]'") from None
    if url.get_backend_name() != "sqlite" or not url.database:
        raise UserError("`storage` takes a postgresql:// URL, or sqlite:///FILE for one machine.")
    directory = Path(f"{url.database}.locks")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write in {directory.parent}: {error.strerror}.") from error
    return FileLocks(directory)
