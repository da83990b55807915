"""The probabilities of breaching an SLA at past cutoffs, beside Kaplan-Meier tables for the same milestone and clock.

A model is fitted on the export at every fifth cutoff, and predicts from the exports at that cutoff and the next four.
The tables are rebuilt at every cutoff. The scores pool the cases that could still be saved: those that were open,
before the milestone and not overdue. Model and tables are told which cases are open, unless --infer_status is set.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from common import convert_log, print_header, print_row

import ppm_lightning
from ppm_lightning.data import Timeline
from ppm_lightning.evaluation.intervals import compute_calibration_error
from ppm_lightning.inference.sla_deadlines import SlaState, summarize_clocks
from ppm_lightning.logs import ReadOptions, read_log
from ppm_lightning.sla import Sla
from ppm_lightning.sla.working_time import DAY

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from service_desk import simulate_log

OFFICE_HOURS = {"working_hours": "Mon-Fri 09:00-17:00"}
SLAS = {
    "desk": {
        "until": "Resolve",
        "within": {"by": "priority", "values": {"high": "4h", "normal": "16h", "low": "80h"}},
        "pause_after": "Request info",
        **OFFICE_HOURS,
    },
    "BPIC20DD": {
        "until": "Declaration FINAL_APPROVED by SUPERVISOR",
        "within": "3d",
        "pause_after": "Declaration REJECTED by EMPLOYEE",
        "calendar": "NL",
        **OFFICE_HOURS,
    },
    "BPIC12C": {"until": ["A_APPROVED", "A_DECLINED", "A_CANCELLED"], "within": "14d"},
}
MIN_STRATUM_SIZE = 10


def load_log(name, attributes):
    """Return the events, the data options and the SLA of a public log, or of "desk:SEED"."""
    name, _, seed = name.partition(":")
    if seed:
        return simulate_log(int(seed)).drop(columns="resolved_by"), {"attributes": attributes or None}, SLAS[name]
    with tempfile.TemporaryDirectory() as directory:
        path = name if Path(name).is_file() else convert_log(name, Path(directory))
        events = pd.read_csv(path, dtype=str, usecols=["case_id", "activity", "timestamp", "resource"])
    events["timestamp"] = pd.to_datetime(events["timestamp"], format="ISO8601")
    return events, {"timezone": "Europe/Amsterdam"}, SLAS[Path(name).stem]


def build_waits(sla, export, cutoff, timezone, open_ids):
    """Return a row per event before the milestone, in clock days. `days_left` is set at an open case's last event."""
    timeline = Timeline.from_events(export.events, cutoff)
    state = SlaState.compute(sla, export, timeline, timezone)
    clock, is_open = state.readings, export.events["case_id"].isin(open_ids).to_numpy()
    is_censored = is_open & clock.is_pending[clock.last_rows]
    waits = export.events.assign(
        calendar_wait=timeline.wait,
        wait=clock.waits / DAY,
        duration=(clock.used[clock.last_rows] + is_censored * clock.waits[clock.last_rows] - clock.used) / DAY,
        is_observed=~is_censored,
        days_left=np.where(timeline.is_last, timeline.repeat(state.compute_days_left(state.is_pending)), np.nan),
    )
    return waits[clock.is_pending & (is_open | ~timeline.is_last)]


def compute_survival(durations, is_observed, days):
    """Return the Kaplan-Meier estimate of P(duration > `days`)."""
    order = np.lexsort([~is_observed, durations])
    hazards = is_observed[order] / np.arange(len(order), 0, -1)
    return np.prod(1 - hazards[durations[order] <= days])


def predict_by_kaplan_meier(waits, cases, keys):
    """Use the waits with the same `keys` that lasted at least as long. Drop the last key while they are too few."""
    columns = {name: waits[name].to_numpy() for name in ("wait", "duration", "is_observed")}
    codes, probabilities = [pd.factorize(waits[key])[0] for key in keys], []
    for row, case in zip(waits.index.get_indexer(cases.index), cases.itertuples(), strict=True):
        selected = columns["wait"] >= case.wait
        for key_codes in codes:
            if (narrower := selected & (key_codes == key_codes[row])).sum() < MIN_STRATUM_SIZE:
                break
            selected = narrower
        sample = columns["duration"][selected], columns["is_observed"][selected]
        probabilities.append(compute_survival(*sample, case.wait + case.days_left))
    return probabilities


def replay_log(name, args):
    """Return a row per cutoff and case that could still be saved."""
    events, options, contents = load_log(name, args.attributes)
    if not args.infer_status:
        options["finished"] = {"column": "is_closed", "positive": True}
    sla, timezone = Sla.load(contents), options.get("timezone", "UTC")
    log = read_log(events, ReadOptions(timezone=options.get("timezone")))
    truth = summarize_clocks(sla, log, timezone, is_finished=True)
    times, tables = log.events["timestamp"], []
    for index, cutoff in enumerate(times.quantile(np.linspace(*args.fractions, args.cutoffs), interpolation="lower")):
        export, open_ids = log.truncate(cutoff), log.events["case_id"][times > cutoff].unique()
        export_events = export.events.assign(is_closed=~export.events["case_id"].isin(open_ids))
        if index % args.cutoffs_per_fit == 0:
            trainer = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
            with tempfile.TemporaryDirectory() as directory:
                trainer["default_root_dir"] = directory
                model = ppm_lightning.fit(export_events, sla=contents, data=options, trainer=trainer)
        predictions = model.predict(export_events).set_index("case_id")
        waits = build_waits(sla, export, cutoff, timezone, predictions.index[predictions["status"] == "open"])
        cases = waits[waits["days_left"] > 0]
        attributes = [*(options.get("attributes") or []), *filter(None, [sla.by])]
        columns = {
            "model": predictions["late_probability"][cases["case_id"]].to_numpy(),
            "kaplan_meier": predict_by_kaplan_meier(waits, cases, ["activity"]),
            "stratified": predict_by_kaplan_meier(waits, cases, ["activity", *attributes]),
            "breached": truth["breached"][cases["case_id"]].to_numpy(),
        }
        tables.append(cases[["case_id", "activity", "calendar_wait", "days_left"]].assign(cutoff=cutoff, **columns))
    return pd.concat(tables, ignore_index=True).assign(log=name)


def print_scores(name, cases):
    breached = cases["breached"]
    model, *baselines = (((cases[key] - breached) ** 2).mean() for key in ("model", "kaplan_meier", "stratified"))
    errors = [f"{compute_calibration_error(cases[key], breached):.3f}" for key in ("model", "kaplan_meier")]
    briers = [f"{score:.4f} ({model / score - 1:+.0%})" for score in baselines]
    print_row(name, f"{len(cases):,}", f"{breached.mean():.0%}", *errors, f"{model:.4f}", *briers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=["desk:1", "desk:2", "desk:3", "BPIC20DD", "BPIC12C"])
    parser.add_argument("--attributes", nargs="*", default=["team"], help="the desk's features besides the priority")
    parser.add_argument("--fractions", nargs=2, type=float, default=[0.5, 0.8], help="the first and last cutoff")
    parser.add_argument("--cutoffs", type=int, default=10)
    parser.add_argument("--cutoffs_per_fit", type=int, default=5)
    parser.add_argument("--infer_status", action="store_true", help="use the cases that the model lists as open")
    parser.add_argument("--output", help="a CSV file for the scored cases")
    args = parser.parse_args()
    calibration = ["Calibration error", "Of Kaplan-Meier"]
    print_header("Log", "Cases", "Breached", *calibration, "Brier score", "Of Kaplan-Meier", "Of it with attributes")
    tables = {}
    for name in args.logs:
        tables[name] = replay_log(name, args)
        print_scores(Path(name).stem, tables[name])
    if len(desks := [table for name, table in tables.items() if name.startswith("desk:")]) > 1:
        print_scores("desk, pooled", pd.concat(desks, ignore_index=True))
    if args.output:
        pd.concat(tables.values()).to_csv(args.output, index=False)


if __name__ == "__main__":
    main()
