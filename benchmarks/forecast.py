"""The forecast of the open cases alone, for four weeks from past exports, beside the mean of the last four weeks.

A model is trained at the first cutoff, and again at every --refit_every cutoffs.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import SEVEN_LOGS, print_header, print_row
from fitted_models import add_models_option, load_or_fit_model, open_model_directory

from ppm_lightning import data
from ppm_lightning.logs.event_log import CORE_COLUMNS, compute_case_spans

WEEK, WEEKS = pd.Timedelta(weeks=1), 4


def count_actual(events, ends, opened_by, week_start):
    """Return a week's closures and events, among the cases that had begun at `opened_by`."""
    begun = events["case_id"][events["timestamp"] <= opened_by].unique()
    in_week = events["timestamp"].between(week_start, week_start + WEEK, inclusive="right")
    counts = events["activity"][in_week & events["case_id"].isin(begun)].value_counts()
    closed = ends[ends.index.isin(begun)].between(week_start, week_start + WEEK, inclusive="right").sum()
    return pd.Series({("closed", ""): closed} | {("events", activity): n for activity, n in counts.items()})


def replay_log(name, fractions, refit_every, directory):
    """Return the forecasts' rows, with the `true` count and its mean over the last four weeks as `baseline`."""
    source = getattr(data, name)()
    events, tables = source.log.events[CORE_COLUMNS], []
    ends = compute_case_spans(events)["end"][source.statuses["is_finished"]]
    for number, fraction in enumerate(fractions):
        now = events["timestamp"].quantile(fraction, interpolation="lower")
        export = events[events["timestamp"] <= now]
        if number % refit_every == 0:
            model = load_or_fit_model(export, directory / f"{name}_{fraction:.2f}")
        forecast = model.forecast(export, weeks=WEEKS).query("quantity in ['closed', 'events']")
        past_starts = [now - n * WEEK for n in range(1, 5)]
        baseline = (
            pd.concat([count_actual(events, ends, start, start) for start in past_starts], axis=1).sum(axis=1) / 4
        )
        for week, (start, rows) in enumerate(forecast.groupby("week_start"), 1):
            if start + WEEK <= source.log.now:
                known = pd.DataFrame({"true": count_actual(events, ends, now, start), "baseline": baseline})
                table = rows.set_index(["quantity", "group"])[["expected", "low", "high"]]
                table = table.join(known.rename_axis(table.index.names), how="outer").fillna(0)
                tables.append(table.reset_index().assign(week=week, fraction=fraction))
    return pd.concat(tables, ignore_index=True)


def compute_next_week_error(rows, column):
    """Return the absolute error, summed over the activities and averaged over the cutoffs."""
    rows = rows[rows["week"] == 1]
    return (rows[column] - rows["true"]).abs().groupby(rows["fraction"]).sum().mean()


def format_coverage(rows):
    return f"{rows['true'].between(rows['low'], rows['high']).mean():.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", nargs="+", default=SEVEN_LOGS, help="public logs")
    parser.add_argument(
        "--fractions",
        nargs="+",
        type=float,
        default=np.linspace(0.35, 0.8, 10),
        help="the cutoffs, as fractions of events",
    )
    parser.add_argument("--refit_every", type=int, default=5, help="cutoffs; 1 trains a model at each")
    parser.add_argument("--output", type=Path, help="a CSV file for every forecast and what happened")
    add_models_option(parser)
    args = parser.parse_args()

    errors = ["Error", "Last four weeks", "Coverage"]
    print_header("Log", "Closures next week", *errors, "Events next week", *errors)
    closures, events, wins = [], [], 0
    with open_model_directory(args.models) as directory:
        for name in args.logs:
            table = replay_log(name, sorted(args.fractions), args.refit_every, directory)
            table = table.assign(log=name, zero=0)
            closures.append(table[table["quantity"] == "closed"])
            events.append(table[table["quantity"] == "events"])
            cells = []
            # An interval of 0 to 0 for a rare activity nearly always holds, so those are left out of the coverage.
            for rows, covered in ((closures[-1], closures[-1]), (events[-1], events[-1].query("expected >= 1"))):
                cells += [f"{compute_next_week_error(rows, column):.1f}" for column in ("zero", "expected", "baseline")]
                cells.append(format_coverage(covered))
            print_row(name, *cells)
            wins += compute_next_week_error(closures[-1], "expected") < compute_next_week_error(
                closures[-1], "baseline"
            )
    if args.output:
        pd.concat([*closures, *events]).drop(columns="zero").to_csv(args.output, index=False)
    print(
        f"\nNext week's closures have a lower error than the mean of the last four weeks on {wins} of "
        f"{len(args.logs)} logs. The 80% intervals hold for the closures of "
        f"{format_coverage(pd.concat(closures))} of all "
        f"weeks ({format_coverage(pd.concat(closures).query('week == 1'))} of first weeks), and for "
        f"{format_coverage(pd.concat(events).query('expected >= 1'))} of the activities' counts."
    )


if __name__ == "__main__":
    main()
