"""The anomaly columns of a table of predictions, with a sentence for each anomalous case."""

import numpy as np
import pandas as pd

from ppm_lightning.data import Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import Estimator
from ppm_lightning.estimators.anomalies import FLAGGED_FRACTION, Evidence, compute_anomaly_scores, iterate_evidence
from ppm_lightning.inference.counterfactuals import format_duration
from ppm_lightning.tasks import NextActivity, Task
from ppm_lightning.tasks.losses import END

NO_ANOMALY = {"anomaly_score": 0.0, "is_anomaly": False, "anomaly_reason": ""}
"""The columns of a case that has no event yet."""
_USUAL_COUNT_QUANTILE = 0.95


def check_anomalies(estimator: Estimator) -> Task:
    """Return the next-activity task, or raise if the model cannot score anomalies."""
    task = estimator.get_task(NextActivity.name)
    if task is None:
        raise UserError("`anomalies` needs a model that was trained on next_activity.")
    if "counts" not in task.state:
        raise UserError("`anomalies` needs statistics that this older checkpoint does not have. Fit the model again.")
    return task


def build_anomaly_columns(estimator: Estimator, timeline: Timeline, now: pd.Timestamp) -> dict[str, np.ndarray]:
    """Return the columns of `NO_ANOMALY` for each case as of `now`. Only flagged cases have a reason."""
    task, tables = check_anomalies(estimator), []
    names = ["", *task.config.activities]
    for evidence in iterate_evidence(estimator, timeline.update(now=now)):
        scores = compute_anomaly_scores(evidence.case_ratios, task.state.get("anomaly_calibration"))
        is_anomaly = scores >= 1 - FLAGGED_FRACTION
        reasons = [_describe_case(evidence, case, names) if flag else "" for case, flag in enumerate(is_anomaly)]
        tables.append(pd.DataFrame(dict(zip(NO_ANOMALY, (scores, is_anomaly, reasons), strict=True))))
    return {str(name): column.to_numpy() for name, column in pd.concat(tables).items()}


def _describe_case(evidence: Evidence, case: int, names: list[str]) -> str:
    """Describe the deviation with the largest ratio. `names` are the activities by code."""
    timeline, first_step = evidence.timeline, evidence.first_steps[case]
    rows = slice(*timeline.offsets[case : case + 2])
    if (is_unknown := timeline.code[rows] < 0).any():
        return f"{timeline.activity[rows][is_unknown.argmax()]} is an activity that the model has never seen"
    steps = slice(first_step, first_step + timeline.lengths[case] + 1)
    largest = {kind: ratios[steps].max() for kind, ratios in evidence.ratios.items()}
    largest["unexpected"] /= 2  # It fits any deviation, so a more specific kind of about the same ratio is preferred.
    kind = max(largest, key=largest.__getitem__)
    step = first_step + int(evidence.ratios[kind][steps].argmax())
    if kind == "unexpected" and evidence.probabilities[step].argmax() == evidence.codes[step] != END:
        step += 1  # The event itself was the most probable one, so its ratio comes from the next step.
    row, code = evidence.rows[step], evidence.codes[step]
    activity, previous = names[code], names[evidence.codes[step - 1]]

    if kind == "precedence":
        codes = evidence.codes[first_step : step + 1]
        ratios = evidence.counts.compute_precedence_ratios(codes, np.arange(len(codes)) == 0)[:, -1]
        other = evidence.counts.frequent_codes[ratios.argmax()]
        if other not in codes[:-1]:
            return f"{activity} has no {names[other]} before it" if code else f"ended without {names[other]}"
        if other != code:
            return f"{activity or 'the end of the case'} comes after {names[other]}, which is rare"
        kind = "loop"
    if kind == "resource":
        resource = timeline.resource[row]
        count, total = evidence.counts.count_assignments(code, resource)
        actor = f"was done by {resource}" if resource else "has no resource"
        return f"{activity} {actor}; that happened in {count:,} of its {total:,} training events"
    if kind == "loop" or kind.startswith("repeat"):
        count = int((timeline.code[rows] == code).sum())
        usual_count = evidence.counts.find_occurrence_quantile(code, _USUAL_COUNT_QUANTILE)
        if count > max(usual_count, 1 if kind == "loop" else 2):
            return f"{activity} occurs {_format_times(count)}; usually at most {_format_times(usual_count)}"
        block = evidence.codes[step : step + (1 if kind == "loop" else int(kind.split()[1]))]
        return f"{' > '.join(names[each] for each in block)} is repeated after {previous}"
    if kind == "wait" or (code == END and evidence.is_open[case]):
        wait = format_duration(timeline.wait[row - 1])
        text = f"{wait} passed between {previous} and {activity}" if code else f"no event for {wait} after {previous}"
        return f"{text}; expected: {format_duration(float(evidence.waits[row - 1 : row].quantile(0.5)))}"
    if kind == "skip":
        skipped = names[evidence.find_skipped_code(step)]
        location = f"between {previous} and {activity}" if previous else f"before {activity}"
        return f"{skipped} is missing {location}" if code else f"ended after {previous}, without {skipped}"
    expected = names[evidence.probabilities[step].argmax()] or "the end of the case"
    if not previous:
        return f"starts with {activity}; expected: {expected}"
    return f"{f'{activity} follows' if code else 'ended after'} {previous}; expected: {expected}"


def _format_times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count:,} times")
