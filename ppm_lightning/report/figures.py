"""The reports' figures, and the conversion of stored curves to their input."""

import itertools
import math
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ppm_lightning.report.page import format_name
from ppm_lightning.report.statistics import Ranking
from ppm_lightning.tasks import TASKS

FIGURE_WIDTH, _PANELS_PER_ROW = 10, 3
_MAX_LABEL_LENGTH = 32
BLUE, GREY = "#2f6fb5", "#7b8794"
_STYLE: Any = {
    "text.parse_math": False,  # A "$" in a label is a dollar sign.
    "figure.constrained_layout.use": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
}


def format_error_title(task: str) -> str:
    if task not in TASKS:
        return f"{format_name(task)}: error"
    return f"{format_name(task)}: {'error rate' if TASKS[task].higher_is_better else 'MAE in days'}"


def to_epoch_curve(pairs: list[list[float]]) -> pd.Series:
    return pd.Series({epoch + 1: value for epoch, value in pairs})


def to_length_curve(rows: list[list[float]]) -> pd.Series:
    return pd.Series({length: error for length, error, _ in rows})


def select_curves(history: dict[str, list], prefix: str) -> dict[str, pd.Series]:
    return {
        format_name(name.removeprefix(prefix)).replace("-", " and "): to_epoch_curve(pairs)
        for name, pairs in history.items()
        if name.startswith(prefix)
    }


def average_curves(curves: list[pd.Series]) -> pd.Series:
    """Average curves with different x values, over the range that at least half of them cover."""
    table = pd.concat(curves, axis=1).sort_index().interpolate("index", limit_area="inside")
    return table.mean(axis=1)[table.count(axis=1) >= len(curves) / 2]


@contextmanager
def use_report_style() -> Iterator[None]:
    with mpl.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def plot_line_panels(
    panels: dict[str, dict[str, pd.Series]], x_label: str, marker: str = "", marked_x: float | None = None
) -> Figure:
    """Plot one panel per title, with one line per name. A name has the same style in every panel."""
    names = list(dict.fromkeys(name for lines in panels.values() for name in lines))
    styles = itertools.cycle(itertools.product(("-", "--", ":"), mpl.color_sequences["tab10"]))
    style_by_name = dict(zip(names, styles, strict=False))
    columns = 2 if len(panels) == 4 else min(len(panels), _PANELS_PER_ROW)
    rows = math.ceil(len(panels) / columns)
    figure = Figure((FIGURE_WIDTH if columns > 1 else FIGURE_WIDTH / 2, 2.2 * rows + 0.6))
    handles = {}
    for panel_index, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, panel_index, title=title, xlabel=x_label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if marked_x is not None:
            axes.axvline(marked_x, color=GREY, linewidth=0.8, linestyle="--")
        for name, line in lines.items():
            dashes, colour = style_by_name[name]
            (handles[name],) = axes.plot(line, dashes, color=colour, marker=marker or "." * (len(line) == 1), ms=4)
    if len(names) > 1:
        legend_columns = max(1, int(12 * figure.get_figwidth()) // (max(map(len, names)) + 6))
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=legend_columns)
    return figure


def plot_delta_by_method(deltas: pd.DataFrame) -> Figure:
    """Plot each setting's Δm as a dot, and each method's mean as a bar."""
    means = deltas.mean().sort_values(ascending=False)
    figure = Figure((FIGURE_WIDTH, 0.9 + 0.28 * len(means)))
    axes = figure.add_subplot(xlabel="Δm in % (left of 0: better than the single-task models)")
    axes.axvline(0, color=GREY, linewidth=0.8)
    for row, method in enumerate(means.index):
        axes.plot(deltas[method], np.full(len(deltas), row), "o", color=BLUE, alpha=0.35, markeredgewidth=0)
    axes.plot(means.to_numpy(), range(len(means)), "|", color="black", markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(means)), means.index)
    axes.set_ylim(-0.6, len(means) - 0.4)
    return figure


def plot_critical_difference(ranking: Ranking) -> Figure:
    """Plot methods by mean rank. A bar joins those whose difference is not significant in Nemenyi's test."""
    ranks, gap = ranking.mean_ranks, ranking.critical_difference
    count, half = len(ranks), math.ceil(len(ranks) / 2)
    group_ends = {rank: ranks[ranks <= rank + gap].max() for rank in reversed(ranks.to_numpy())}
    bars = {end: start for start, end in group_ends.items() if end > start}  # The lowest start is written last.
    below_bars = 0.5 * len(bars) + 0.8
    figure = Figure((FIGURE_WIDTH, 1.1 + 0.22 * (half + below_bars)))
    axes = figure.add_subplot(xlim=(1, count), ylim=(below_bars + half, 0), xticks=range(1, count + 1), yticks=[])
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.spines["top"].set_visible(True)
    axes.xaxis.tick_top()
    axes.set_title(f"Mean rank (1 is best); critical difference {gap:.2f}")
    for index, (name, rank) in enumerate(ranks.items()):
        on_left = index < half
        depth, edge = below_bars + (index if on_left else count - 1 - index), 1 if on_left else count
        axes.plot([rank, rank, edge], [0, depth, depth], color=GREY, linewidth=0.9, clip_on=False)
        axes.text(edge, depth, f" {name} ({rank:.1f}) ", ha="right" if on_left else "left", va="center")
    for level, (end, start) in enumerate(sorted(bars.items()), 1):
        axes.plot([start, end], [0.5 * level] * 2, color=BLUE, linewidth=3, clip_on=False)
    return figure


def plot_confusion_matrix(counts: pd.DataFrame) -> Figure:
    """Plot true classes as rows and predicted classes as columns, coloured by the fraction of the row."""
    fractions = counts.div(counts.sum(axis=1), axis=0).fillna(0).to_numpy()
    figure = Figure((min(FIGURE_WIDTH, 4 + 0.4 * counts.shape[1]), 2.6 + 0.3 * len(counts)))
    axes = figure.add_subplot(xlabel="Predicted", ylabel="Actual")
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(counts.shape[1]), shorten_labels(counts.columns), rotation=40, ha="right")
    axes.set_yticks(range(len(counts)), shorten_labels(counts.index))
    for (row, column), count in np.ndenumerate(counts.to_numpy()):
        if count:
            colour = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, str(count), ha="center", va="center", size=7, color=colour)
    return figure


def shorten_labels(labels: Iterable[str]) -> list[str]:
    """Shorten labels to fit an axis, by eliding first the words that occur in the most labels."""
    split = [label.split() for label in labels]
    label_counts = Counter(word for label in split for word in set(label))
    texts = []
    for label in split:
        kept = list(label)
        by_frequency = sorted(range(len(label)), key=lambda index: (label_counts[label[index]], index), reverse=True)
        for index in by_frequency[:-1]:
            if len(_join_words(kept)) > _MAX_LABEL_LENGTH:
                kept[index] = "…"
        text, half = _join_words(kept), _MAX_LABEL_LENGTH // 2
        texts.append(text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}")
    return texts


def _join_words(label: list[str]) -> str:
    return re.sub(r"…( …)+", "…", " ".join(label))
