"""Tests that compare methods over several settings (Demšar, 2006)."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

ALPHA = 0.05


def compute_signed_rank_tests(differences: pd.DataFrame) -> pd.DataFrame:
    """Wilcoxon's two-sided test of each column against 0, and its p corrected for all columns by Holm's method."""
    p = pd.Series({name: _compute_wilcoxon_p(column.dropna()) for name, column in differences.items()}, dtype=float)
    ascending = p.sort_values()
    holm = (ascending * np.arange(len(p), 0, -1)).cummax().clip(upper=1)
    return pd.DataFrame({"p": p, "p (Holm)": holm[p.index]})


def get_min_setting_count(test_count: int) -> int:
    """Return the fewest settings at which a method that wins in all of them is significant after Holm's correction."""
    return math.floor(math.log2(2 * max(test_count, 1) / ALPHA)) + 1


def _compute_wilcoxon_p(differences: pd.Series) -> float:
    return float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0


@dataclass
class Ranking:
    """Friedman's test, and the gap in mean rank that Nemenyi's test calls significant."""

    mean_ranks: pd.Series
    settings: int
    p: float
    critical_difference: float


def rank_methods(scores: pd.DataFrame) -> Ranking | None:
    """Rank the columns, lowest first, over the rows that have them all. Needs three methods and two rows."""
    scores = scores.dropna()
    settings, methods = scores.shape
    if settings < 2 or methods < 3:
        return None
    all_tied = (scores.nunique(axis=1) == 1).all()
    p = 1.0 if all_tied else float(stats.friedmanchisquare(*scores.to_numpy().T).pvalue)
    q = stats.studentized_range.ppf(1 - ALPHA, methods, np.inf) / math.sqrt(2)
    gap = q * math.sqrt(methods * (methods + 1) / (6 * settings))
    return Ranking(scores.rank(axis=1).mean().sort_values(), settings, p, float(gap))
