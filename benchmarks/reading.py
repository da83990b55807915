"""Reading time: the public logs, XES versus pm4py, and a million rows from the database in PPM_TEST_POSTGRES."""

import os
import sys
import tempfile
import time
import timeit
import uuid
from functools import partial
from pathlib import Path

import sqlalchemy
from common import print_header, print_row, run, write_synthetic_log

from ppm_lightning.logs import ReadOptions, read_log
from ppm_lightning.logs.catalog import NAMED_LOGS
from ppm_lightning.logs.database import write_database_table

SCRIPT = "import sys, time; from {} import {} as read; t = time.time(); read(sys.argv[1]); print(time.time() - t)"


def time_public_logs(repeat_count=3):
    print_header("Log", "CPU seconds")
    for name, log in NAMED_LOGS.items():
        if log.publication and log.publication.path.exists():
            seconds = timeit.repeat(
                partial(read_log, log.publication.path), timer=time.process_time, number=1, repeat=repeat_count
            )
            print_row(name, f"{min(seconds):.3f}")
    print()


def compare_xes_readers(name="RoadTrafficFines"):
    path = NAMED_LOGS[name].source()
    print_header(name, "Seconds", "Peak memory (GB)")
    seconds = []
    for module, function in (("pm4py", "read_xes"), ("ppm_lightning.logs", "read_log")):
        result = run(sys.executable, "-c", SCRIPT.format(module, function), str(path))
        seconds.append(result.parse_last_json())
        print_row(f"{module}.{function}", f"{seconds[-1]:.1f}", f"{result.peak_gigabytes:.2f}")
    print(f"\n{seconds[0] / seconds[1]:.1f} times as fast.\n")


def time_postgresql(url, events=1_000_000):
    name = f"events_{uuid.uuid4().hex}"
    with tempfile.TemporaryDirectory() as directory:
        write_database_table(read_log(write_synthetic_log(Path(directory) / "log.csv", events)).events, url, name)
    try:
        started = time.perf_counter()
        log = read_log(url, ReadOptions(query=f"SELECT * FROM {name}"))
        print(f"{len(log.events):,} rows from PostgreSQL: {time.perf_counter() - started:.1f} s.")
    finally:
        engine = sqlalchemy.create_engine(sqlalchemy.make_url(url).set(drivername="postgresql+psycopg"))
        sqlalchemy.Table(name, sqlalchemy.MetaData()).drop(engine)


if __name__ == "__main__":
    compare_xes_readers()  # First, since its subprocesses inherit this process's peak memory.
    time_public_logs()
    if postgres_url := os.environ.get("PPM_TEST_POSTGRES"):
        time_postgresql(postgres_url)
    else:
        print("PPM_TEST_POSTGRES is not set, so PostgreSQL was not timed.")
