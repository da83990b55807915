"""Reading a query and writing a table through SQLAlchemy, which is slow to import and therefore imported lazily."""

import datetime
import decimal
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import pyarrow as pa

from ppm_lightning.errors import UserError
from ppm_lightning.logs.append import KEY_COLUMNS, check_not_history, drop_stored_rows, fill_as_of, parse_as_of
from ppm_lightning.logs.formats.csv_writer import format_iso_timestamps
from ppm_lightning.logs.options import check_cell_count

if TYPE_CHECKING:
    import sqlalchemy

_URL = re.compile(r"[a-zA-Z][\w+]+://")
_WEB_SCHEMES = ("http", "ftp", "file", "s3", "gs")
# The password ends at the last "@", since it may hold one itself. A port followed by a database is not a password.
_PASSWORD = re.compile(r"(://[^:/]*?):(?!\d+/\w*\?).*@", re.DOTALL)
_SECRET_PARAMETER = re.compile(r"(?i)(?<=[?&])(?:\w*password|passwd|pwd|\w*token|\w*secret|odbc_connect)=[^&]*&?")
_CHUNK_ROWS, _MAX_IDENTIFIER_BYTES = 20_000, 63
_ARROW_TYPES = (str, bool, int, float, decimal.Decimal, datetime.datetime)


def is_database_url(source: object) -> bool:
    return isinstance(source, str) and _URL.match(source) is not None and not source.lower().startswith(_WEB_SCHEMES)


def redact_password(url: str) -> str:
    """Return `url` without its password and secret parameters. Other text, such as a path, is unchanged."""
    if not _URL.match(url):
        return url
    return _PASSWORD.sub(r"\1@", _SECRET_PARAMETER.sub("", url)).rstrip("?&")


def read_query(url: str, query: str | None) -> pd.DataFrame:
    """Run `query` in a transaction that is never committed, and is read-only in SQLite, PostgreSQL and DuckDB."""
    if not query:
        raise UserError(
            "Select the events, as in `data.query='SELECT * FROM events'`. Pass an OCEL 2 file by its path."
        )
    with _connect(url, read_only=True) as connection:
        # Without parameters, a % or a : in the query is not a placeholder.
        options = {"no_parameters": True, "yield_per": _CHUNK_ROWS, "postgresql_readonly": True}
        result = connection.execution_options(**options).exec_driver_sql(query)
        if not result.returns_rows:
            raise UserError("`data.query` gives no rows. It must be one SELECT.")
        names = list(result.keys())
        columns: list[list[Any]] = [[] for _ in names]
        for rows in result.partitions(_CHUNK_ROWS):
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                column.extend(values)
            check_cell_count(len(columns[0]), len(names))
    frame = pd.DataFrame(dict(enumerate(map(_to_series, columns))))
    return frame.set_axis(names, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1, name="row"))


def write_database_table(frame: pd.DataFrame, url: str, name: str) -> None:
    """Write the table `name` in one transaction. An existing table is replaced only if this module created it.

    In PostgreSQL, `name` may be "schema.table".
    """
    with _begin_write(url, name) as connection:
        frame = _convert_times(frame, connection)
        table = _build_table(frame, name, connection.dialect.name == "postgresql")
        _clear_or_create_table(connection, table)
        _insert_rows(connection, table, frame)


def append_database_table(frame: pd.DataFrame, url: str, name: str) -> int:
    """As `append_table`, for the table `name`, in one transaction. Columns that the table lacks are added to it."""
    frame = fill_as_of(frame)
    with _begin_write(url, name) as connection:
        if frame.empty:
            return 0
        frame = _convert_times(frame, connection)
        table = _build_table(frame, name, connection.dialect.name == "postgresql")
        if (stored_types := _read_column_types(connection, table)) is None:
            table.create(connection)
        else:
            if missing := [key for key in KEY_COLUMNS if key not in stored_types]:
                raise UserError(f"The table {table.fullname!r} has no column {missing[0]!r}. Choose another `table`.")
            frame = drop_stored_rows(frame, _read_keys(connection, table, frame["as_of"].unique()))
            if len(frame):
                _add_columns(connection, table, stored_types)
        _insert_rows(connection, table, frame)
    return len(frame)


@contextmanager
def _begin_write(url: str, table_name: str) -> Iterator["sqlalchemy.Connection"]:
    """Open a transaction that excludes this module's other writers to `table_name`."""
    try:
        if parse_url(url, read_only=False).get_backend_name() not in ("sqlite", "postgresql"):
            raise UserError("Tables are written to SQLite and PostgreSQL only. Write a .csv or .parquet file.")
        with _connect(url, read_only=False) as connection:
            if connection.dialect.name == "sqlite":
                connection.exec_driver_sql("BEGIN IMMEDIATE")  # sqlite3 does not begin a transaction before DROP.
            else:
                lock_key = zlib.crc32(_get_marker(table_name.rpartition(".")[2]).encode())
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({lock_key})")
            yield connection
            connection.commit()
    except UserError as error:
        raise UserError(f"{redact_password(url)}: {error}") from None


@contextmanager
def _connect(address: str, read_only: bool) -> Iterator["sqlalchemy.Connection"]:
    import sqlalchemy

    url = parse_url(address, read_only)
    arguments = {"read_only": True} if _is_duckdb_file(url) else {}
    with (
        translate_database_errors(url),
        sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, connect_args=arguments).connect() as connection,
    ):
        yield connection


def _is_duckdb_file(url: "sqlalchemy.URL") -> bool:
    return url.get_backend_name() == "duckdb" and not (url.database or ":memory:").startswith((":memory:", "md:"))


@contextmanager
def translate_database_errors(url: "sqlalchemy.URL", error_class: type[UserError] = UserError) -> Iterator[None]:
    """Re-raise SQLAlchemy's errors as `error_class`, without the password."""
    import sqlalchemy

    try:
        yield
    except ImportError as error:
        advice = ": pip install 'psycopg[binary]'" if url.drivername == "postgresql+psycopg" else "."
        raise UserError(f"This database needs its driver ({error}){advice}") from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        reason = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        if url.password:
            reason = re.sub(rf"(?<!\w){re.escape(url.password)}(?!\w)", "***", reason)
        raise error_class(f"The database reported: {reason}") from None


def parse_url(address: str, read_only: bool) -> "sqlalchemy.URL":
    import sqlalchemy

    try:
        url = sqlalchemy.make_url(address)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise UserError("A database URL looks like postgresql://user@host/database or sqlite:///FILE.") from None
    if "@" in f"{url.host}{url.database}" and url.password:
        raise UserError("Write an @ in the password as %40, or give the password in PGPASSWORD.")
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" and not _is_duckdb_file(url):
        return url
    if url.database in (None, "", ":memory:"):
        raise UserError("A SQLite URL names its file after three slashes, as in sqlite:///orders.db.")
    path = Path(str(url.database)).expanduser().absolute()
    if read_only and not path.is_file():
        raise UserError(f"There is no file {path}. Check the path; an absolute one follows four slashes.")
    if _is_duckdb_file(url):
        return url.set(database=str(path))
    return url.set(database=path.as_uri(), query={"mode": "ro" if read_only else "rwc", "uri": "true"})


def _to_series(values: list[Any]) -> pd.Series:
    """Use Arrow, which keeps long integers with nulls exact. A SQLite column of mixed types has dtype object."""
    value_types = set(map(type, values)) - {type(None)}
    if len(value_types) == 1 and value_types.pop() in _ARROW_TYPES:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values, from_pandas=True)))
    return pd.Series(values, dtype=object)


def _get_marker(name: str) -> str:
    """Return the name of the constraint that marks a table as ours. SQLite has no table comments for this."""
    return f"written_by_ppm_lightning_{zlib.crc32(name.encode()):08x}"


def _build_table(frame: pd.DataFrame, name: str, is_postgresql: bool) -> "sqlalchemy.Table":
    import sqlalchemy

    def get_column_type(cells: pd.Series) -> Any:
        if cells.dtype.kind == "M":
            return sqlalchemy.TIMESTAMP(timezone=cells.dt.tz is not None)
        numbers = {"boolean": sqlalchemy.Boolean, "integer": sqlalchemy.BigInteger, "floating": sqlalchemy.Double}
        return numbers.get(pd.api.types.infer_dtype(cells), sqlalchemy.Text)()

    schema, labels = "", list(map(str, frame.columns))
    if is_postgresql:
        schema, _, name = name.rpartition(".")
        if not 0 < len(name.encode()) <= _MAX_IDENTIFIER_BYTES:
            raise UserError(f"`table` must have 1 to {_MAX_IDENTIFIER_BYTES} bytes after its schema; got {name!r}.")
        labels = _truncate_identifiers(labels)
    columns = [
        sqlalchemy.Column(label, get_column_type(frame.iloc[:, position]), key=f"column_{position}")
        for position, label in enumerate(labels)
    ]
    marker = sqlalchemy.CheckConstraint("1 = 1", name=_get_marker(name))
    return sqlalchemy.Table(name, sqlalchemy.MetaData(), *columns, marker, schema=schema or None)


def _truncate_identifiers(names: list[str]) -> list[str]:
    """Truncate `names` as PostgreSQL would. Those that would then collide end in a checksum."""
    truncated = [name.encode()[:_MAX_IDENTIFIER_BYTES] for name in names]
    return [
        prefix.decode(errors="ignore")
        if truncated.count(prefix) == 1
        else f"{prefix[: _MAX_IDENTIFIER_BYTES - 9].decode(errors='ignore')}_{zlib.crc32(name.encode()):08x}"
        for name, prefix in zip(names, truncated, strict=True)
    ]


def _convert_times(frame: pd.DataFrame, connection: "sqlalchemy.Connection") -> pd.DataFrame:
    """SQLite's timestamps have no time zone, so it gets ISO 8601 text."""
    if connection.dialect.name != "sqlite":
        return frame
    return frame.assign(
        **{key: format_iso_timestamps(cells) for key, cells in frame.items() if cells.dtype.kind == "M"}
    )


def _insert_rows(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table", frame: pd.DataFrame) -> None:
    for start in range(0, len(frame), _CHUNK_ROWS):
        part = frame.iloc[start : start + _CHUNK_ROWS].set_axis(table.columns.keys(), axis=1)
        connection.execute(table.insert(), part.astype(object).where(part.notna(), None).to_dict("records"))


def _read_column_types(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table") -> dict[str, str] | None:
    """Return the SQL type of each stored column, or None if `table` does not exist. It must have our marker."""
    import sqlalchemy

    inspector = sqlalchemy.inspect(connection)
    if not inspector.has_table(table.name, table.schema):
        return None
    constraints = inspector.get_check_constraints(table.name, table.schema)
    if _get_marker(table.name) not in [constraint["name"] for constraint in constraints]:
        raise UserError(f"The table {table.fullname!r} exists, and ppm did not write it. Choose another `table`.")
    columns = inspector.get_columns(table.name, table.schema)
    return {column["name"]: column["type"].compile(connection.dialect) for column in columns}


def _clear_or_create_table(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table") -> None:
    if (stored_types := _read_column_types(connection, table)) is not None:
        if "as_of" in stored_types:
            check_not_history(len(_list_runs(connection, table)), f"The table {table.fullname!r}")
        if [*stored_types.items()] == [(each.name, each.type.compile(connection.dialect)) for each in table.columns]:
            connection.execute(table.delete())  # Unlike DROP, this keeps views and privileges.
            return
        table.drop(connection)
    table.create(connection)


def _list_runs(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table") -> list:
    """Return the distinct stored values of `as_of`."""
    import sqlalchemy

    as_of: Any = sqlalchemy.column("as_of")
    return list(connection.scalars(sqlalchemy.select(as_of).select_from(table).where(as_of.is_not(None)).distinct()))


def _read_keys(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table", times: Any) -> pd.DataFrame:
    """Return the `KEY_COLUMNS` of the stored rows whose `as_of` is among `times`."""
    import sqlalchemy

    runs = _list_runs(connection, table)
    try:
        matches = list(compress(runs, parse_as_of(list(map(str, runs))).isin(parse_as_of(times))))
    except ValueError as error:
        raise UserError(f"Cannot append to the table {table.fullname!r}: {error}.") from None
    query: Any = sqlalchemy.select(*map(sqlalchemy.column, KEY_COLUMNS)).select_from(table)
    rows = connection.execute(query.where(sqlalchemy.column("as_of").in_(matches))).all()
    return pd.DataFrame([(str(as_of), case_id) for as_of, case_id in rows], columns=KEY_COLUMNS)


def _add_columns(connection: "sqlalchemy.Connection", table: "sqlalchemy.Table", stored_types: dict[str, str]) -> None:
    """Add the columns of `table` that are not stored. The others must keep their type."""
    dialect = connection.dialect
    for column in table.columns:
        column_type, names = column.type.compile(dialect), dialect.identifier_preparer
        if column.name not in stored_types:
            connection.exec_driver_sql(
                f"ALTER TABLE {names.format_table(table)} ADD COLUMN {names.quote(column.name)} {column_type}", ()
            )
        elif stored_types[column.name] != column_type:
            raise UserError(
                f"The column {column.name!r} of the table {table.fullname!r} is {stored_types[column.name]}, but this "
                f"run's is {column_type}. The table is unchanged; choose another `table`."
            )
