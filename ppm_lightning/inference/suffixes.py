"""The most probable rest of a case, and its similarity to the true one."""

import numpy as np
import pandas as pd
from rapidfuzz.distance import OSA

from ppm_lightning.data import Preprocessor, Timeline
from ppm_lightning.errors import UserError
from ppm_lightning.estimators import Estimator
from ppm_lightning.inference.rollout import roll_out
from ppm_lightning.tasks import NextActivity
from ppm_lightning.tasks.losses import END

ARROW = " > "


def predict_suffixes(
    estimator: Estimator, preprocessor: Preprocessor, timeline: Timeline, rows: np.ndarray, may_end: bool = False
) -> list[list[int]]:
    """Return the activity codes that follow each of `rows`, decoded greedily and without context."""
    if not estimator.get_task(NextActivity.name):
        raise UserError("`suffix` needs a model that was trained on next_activity.")
    events = roll_out(estimator, timeline.update(history=None), rows, preprocessor.max_case_length, may_end=may_end)
    ends = np.searchsorted(events["prefix"], np.arange(1, len(rows) + 1))
    return [codes.tolist() for codes in np.split(events["code"].to_numpy(), ends)[:-1]]


def format_suffixes(suffixes: list[list[int]], preprocessor: Preprocessor) -> list[str]:
    return [ARROW.join(preprocessor.encoder.activities[code - 1] for code in suffix) for suffix in suffixes]


def score_suffixes(estimator: Estimator, preprocessor: Preprocessor, timeline: Timeline) -> pd.DataFrame:
    """Return for each scored prefix of a finished case its `suffix`, and that one's and the baseline's similarity."""
    rows = np.flatnonzero(timeline.is_prefix & timeline.is_finished)
    spans = [slice(row + 1, end) for row, end in zip(rows, timeline.repeat(timeline.offsets[1:])[rows], strict=True)]
    codes, activities = timeline.code.tolist(), timeline.activity.tolist()
    suffixes = predict_suffixes(estimator, preprocessor, timeline, rows, timeline.scores_end)
    baseline = {code: _follow_successors(code, preprocessor) for code in set(codes)}
    columns = {
        "suffix": format_suffixes(suffixes, preprocessor),
        "true_suffix": [ARROW.join(activities[span]) for span in spans],
        "suffix_similarity": [
            compute_similarity(suffix, codes[span]) for suffix, span in zip(suffixes, spans, strict=True)
        ],
        "baseline_similarity": [compute_similarity(baseline[codes[span.start - 1]], codes[span]) for span in spans],
    }
    return pd.DataFrame(columns, rows)


def compute_similarity(predicted: list[int], actual: list[int]) -> float:
    """Return 1 - restricted Damerau-Levenshtein distance / longer length, with the end as a last step."""
    return 1 - OSA.distance(predicted, actual) / (max(len(predicted), len(actual)) + 1)


def _follow_successors(code: int, preprocessor: Preprocessor) -> list[int]:
    """Always take the most frequent next activity, for at most the length of the longest training case."""
    suffix: list[int] = []
    while len(suffix) < preprocessor.max_case_length and (code := preprocessor.successors[max(code, 0)]) != END:
        suffix.append(code)
    return suffix
