"""Small SVG charts of a weekly series and its forecast. A page can have hundreds, which matplotlib draws too slowly."""

import numpy as np
import pandas as pd

_WIDTH, _HEIGHT = 300, 130
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 294, 8, 110
_BLUE, _GREY = "#2f6fb5", "#7b8794"


def render_series_chart(title_html: str, history: np.ndarray, rows: pd.DataFrame) -> str:
    """Draw the counts of the past weeks, and then the forecast in `rows` of one series."""
    expected, low, high = (rows[name].to_numpy(float) for name in ("expected", "low", "high"))
    unchanged = rows.get("expected_unchanged", rows["expected"]).to_numpy(float)
    max_count = float(np.ceil(np.concatenate([history, expected, high, unchanged, [1]]).max()))
    edges = np.linspace(_LEFT, _RIGHT, len(history) + len(rows) + 1)
    past_edges, future_edges = edges[: len(history) + 1], edges[len(history) :]

    def to_points(week_edges: np.ndarray, counts: np.ndarray) -> list[str]:
        """Each week is a horizontal step."""
        heights = _BOTTOM - counts.repeat(2) / max_count * (_BOTTOM - _TOP)
        return [f"{x:.1f},{y:.1f}" for x, y in zip(week_edges.repeat(2)[1:-1], heights, strict=True)]

    def render_line(week_edges: np.ndarray, counts: np.ndarray, style: str) -> str:
        return f'<polyline fill="none" {style} points="{" ".join(to_points(week_edges, counts))}"/>'

    def render_label(x: float, y: float, anchor: str, text: str) -> str:
        return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" font-size="10" fill="#52606d">{text}</text>'

    now, week = rows["week_start"].iloc[0], pd.Timedelta(weeks=1)
    band = " ".join(to_points(future_edges, high) + to_points(future_edges, low)[::-1])
    shapes = [
        f'<path d="M{_LEFT},{_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="#d9dee3"/>',
        f'<polygon fill="{_BLUE}" opacity=".18" points="{band}"/>',
        render_line(past_edges, history, f'stroke="{_GREY}"'),
        render_line(future_edges, unchanged, 'stroke="#1f2933" stroke-dasharray="3 2"')
        * ("expected_unchanged" in rows),
        render_line(future_edges, expected, f'stroke="{_BLUE}" stroke-width="2"'),
        render_label(_LEFT - 4, _TOP + 4, "end", f"{max_count:,.0f}"),
        render_label(_LEFT - 4, _BOTTOM + 3, "end", "0"),
        render_label(_LEFT, _HEIGHT - 6, "start", f"{now - len(history) * week:%Y-%m-%d}"),
        render_label(_RIGHT, _HEIGHT - 6, "end", f"{now + len(rows) * week:%Y-%m-%d}"),
    ]
    summary = f"Next week: {expected[0]:,.0f} ({low[0]:,.0f} to {high[0]:,.0f})"
    return (
        f'<figure style="margin:0;overflow-wrap:anywhere"><figcaption><b>{title_html}</b><br><small>{summary}</small>'
        f'</figcaption><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title_html}: {summary}">'
        f"{''.join(shapes)}</svg></figure>"
    )


def render_chart_grid(charts: list[str]) -> str:
    style = "display:grid;grid-template-columns:repeat(auto-fill,minmax(17rem,1fr));gap:1rem;align-items:end"
    return f'<div style="{style}">{"".join(charts)}</div>'
