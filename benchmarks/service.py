"""`ppm serve` with 100,000 open cases, beside a short and a ten times longer history of finished cases.

The clients share the machine with the service. CPU times are the service's.
"""

import argparse
import json
import multiprocessing
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import psutil
from common import PPM, print_header, print_row, run

from ppm_lightning.logs.demo import demo_log
from ppm_lightning.serve.schemas import to_records
from ppm_lightning.serve.store import EventStore

JSON_HEADERS = {"Content-Type": "application/json"}


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000, help="The number of open cases.")
    parser.add_argument("--finished", type=int, default=20_000, help="The finished cases in the short history.")
    parser.add_argument("--rate", type=int, default=5000, help="The events per second during the load test.")
    parser.add_argument("--batch", type=int, default=500, help="The events per request during the load test.")
    parser.add_argument("--seconds", type=int, default=10, help="The duration of the load test.")
    parser.add_argument("--storage", help="An empty database. By default, a new SQLite file.")
    parser.add_argument("--ckpt_path", help="A run on the demo log. By default, one is trained.")
    parser.add_argument("--write_replica", action="store_true", help="Post the load test's events to a second replica.")
    parser.add_argument("--page", action="store_true", help="Also time the worklist in Chromium.")
    return parser.parse_args()


def copy_cases(prefix, count, is_finished):
    """Return copies of random open or finished demo cases, each shifted back by up to a day."""
    log, rng = demo_log(), np.random.default_rng(count)
    is_closed = log.groupby("case_id")["activity"].last() == "Close claim"
    originals = rng.choice(is_closed.index[is_closed == is_finished], count)
    copies = pd.DataFrame({"case_id": originals, "shift": rng.integers(86_400, size=count)})
    events = copies.reset_index().merge(log)
    events["case_id"] = prefix + events.pop("index").astype(str)
    events["timestamp"] -= pd.to_timedelta(events.pop("shift"), "s")
    return events


def fill_store(storage, events):
    """Write to the database directly, which takes a fraction of the time of posting."""
    with closing(EventStore(storage)) as store:
        for start in range(0, len(events), 50_000):
            store.add_events(to_records(events[start : start + 50_000]))


def create_client(url):
    return httpx.Client(base_url=url, timeout=600, trust_env=False, verify=False)


@contextmanager
def start_service(checkpoint, storage):
    command = [*PPM, "serve", f"--ckpt_path={checkpoint}", f"--storage={storage}", "--deadline=14", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://\S+", line)))
            with create_client(url) as client:
                yield psutil.Process(process.pid), client
        finally:
            process.terminate()


def get_cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def time_requests(process, client, paths, prepare=lambda path: None):
    """Return each request's wall-clock milliseconds, and the mean CPU milliseconds. `prepare` is not timed."""
    wall_seconds, cpu_seconds = [], []
    for path in paths:
        prepare(path)
        cpu_start, start = get_cpu_seconds(process), time.perf_counter()
        client.get(path).raise_for_status()
        wall_seconds.append(time.perf_counter() - start)
        cpu_seconds.append(get_cpu_seconds(process) - cpu_start)
    return 1000 * np.array(wall_seconds), 1000 * np.mean(cpu_seconds)


def format_latency(wall_ms, cpu_ms):
    return f"{np.median(wall_ms):,.1f} ms ({cpu_ms:,.1f} ms CPU)"


def build_event(case_number, timestamp):
    return {"case_id": f"open-{case_number}", "activity": "Check documents", "timestamp": str(timestamp)}


def measure_idle_service(process, client, case_count, now):
    rng = np.random.default_rng(0)
    paths = [f"/cases/open-{number}" for number in rng.integers(case_count, size=160)]
    results = {"Start, with imports": f"{get_cpu_seconds(process):.1f} s CPU"}
    results["One case"] = format_latency(*time_requests(process, client, paths[:100]))
    times = iter(pd.date_range(now, periods=100, freq="s"))

    def post_event(path):
        client.post("/events", json=[build_event(path.rpartition("-")[2], next(times))]).raise_for_status()

    results["The first response after a new event"] = format_latency(
        *time_requests(process, client, paths[100:], post_event)
    )
    results["Memory"] = f"{process.memory_info().rss / 1e9:.2f} GB"
    return results


def post_at_rate(url, bodies, interval_seconds, elapsed_seconds):
    with create_client(url) as client:
        start = time.perf_counter()
        for number, body in enumerate(bodies):
            time.sleep(max(0, start + number * interval_seconds - time.perf_counter()))
            client.post("/events", content=body, headers=JSON_HEADERS).raise_for_status()
        elapsed_seconds.value = max(time.perf_counter() - start, len(bodies) * interval_seconds)


def measure_under_load(process, client, write_url, arguments, now):
    """Request single cases one after another, while another process posts events of random open cases."""
    rng, event_count = np.random.default_rng(1), arguments.rate * arguments.seconds
    times = pd.date_range(now, periods=event_count, freq=pd.Timedelta(seconds=1 / arguments.rate))
    events = list(map(build_event, rng.integers(arguments.cases, size=event_count), times))
    bodies = [json.dumps(events[start : start + arguments.batch]) for start in range(0, event_count, arguments.batch)]
    context = multiprocessing.get_context("fork")
    elapsed_seconds = context.Value("d")
    writer = context.Process(
        target=post_at_rate, args=(write_url, bodies, arguments.batch / arguments.rate, elapsed_seconds)
    )
    writer.start()
    paths = (f"/cases/open-{rng.integers(arguments.cases)}?wait=false" for _ in iter(writer.is_alive, False))
    wall_ms, _ = time_requests(process, client, paths)
    print_row(f"Events per second, in batches of {arguments.batch:,}", f"{event_count / elapsed_seconds.value:,.0f}")
    percentiles = ", ".join(f"{value:.1f} ms" for value in np.quantile(wall_ms, [0.5, 0.99]))
    print_row("One case with `wait=false` meanwhile: median, 99th percentile", percentiles)


def measure_page(url):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        steps = {
            "open": (lambda: page.goto(url), "#cases tr"),
            "forecast": (lambda: None, ".weeks"),
            "sort by case": (lambda: page.dispatch_event("#column-case_id button", "click"), "#cases tr"),
            "search": (lambda: page.get_by_label("Search").fill("open-777"), "#cases tr"),
            "open a case": (lambda: page.dispatch_event("#cases tr", "click"), ".steps"),
        }
        for name, (act, selector) in steps.items():
            start = time.perf_counter()
            act()
            page.wait_for_selector(selector)
            print_row(f"Page: {name}", f"{time.perf_counter() - start:.2f} s")


def main(arguments, directory):
    if not arguments.ckpt_path:
        run(*PPM, "fit", "--data=Demo", "--trainer.max_epochs=10", f"--trainer.default_root_dir={directory}")
    checkpoint = arguments.ckpt_path or Path(directory, "lightning_logs", "version_0")
    storage, now = arguments.storage or f"sqlite:///{directory}/events.db", demo_log()["timestamp"].max()
    short_history = [copy_cases("finished-", arguments.finished, True), copy_cases("open-", arguments.cases, False)]
    columns = {}
    for events in (pd.concat(short_history), copy_cases("older-", 9 * arguments.finished, True)):
        fill_store(storage, events)
        now += pd.Timedelta(minutes=2)
        with start_service(checkpoint, storage) as (process, client):
            is_long_history, event_count = bool(columns), client.get("/health").json()["events"]
            columns[f"{event_count:,} events"] = measure_idle_service(process, client, arguments.cases, now)
            if not is_long_history:
                continue
            print_header(f"{arguments.cases:,} open cases", *columns)
            for name in next(iter(columns.values())):
                print_row(name, *(column[name] for column in columns.values()))
            print_header("With the long history", "")
            with (
                start_service(checkpoint, storage) if arguments.write_replica else nullcontext((None, client)) as writer
            ):
                measure_under_load(process, client, str(writer[1].base_url), arguments, now + pd.Timedelta(minutes=2))
            for number, name in enumerate(("All open cases: the first time", "All open cases: after a new event")):
                client.post("/events", json=[build_event(number, now)]).raise_for_status()
                print_row(name, format_latency(*time_requests(process, client, ["/cases?only_open=true&limit=1"])))
            if arguments.page:
                measure_page(str(client.base_url))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(parse_arguments(), temporary_directory)
