"""One self-contained HTML page, with each of its tables also as CSV and LaTeX."""

import base64
import io
import re
from collections.abc import Callable, Iterable
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from ppm_lightning.atomic_io import write_text
from ppm_lightning.logs.write import write_table

if TYPE_CHECKING:  # A page without figures needs no matplotlib, which is slow to import.
    from matplotlib.figure import Figure

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1f2933; background: #fff; max-width: 62rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d9dee3; }
.figure { overflow-x: auto; }
img { max-width: max(100%, 44rem); }
code { font-size: .9em; background: #f0f3f6; padding: 0 .2em; }
.lead { background: #eef4fb; border-left: 4px solid #2f6fb5; padding: .8rem 1rem; }
.table { max-height: 34rem; overflow: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-size: .9rem; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #e4e8ec; text-align: left; }
th { position: sticky; top: 0; background: #f5f7f9; }
.number { text-align: right; }
@media (max-width: 46rem) {
  body { margin: 1rem auto; }
  h1 { font-size: 1.5rem; }
  h2 { font-size: 1.2rem; }
  td { white-space: nowrap; }
  img.small { max-width: 100%; }
}
"""
# In pixels. A wider figure scrolls on a phone, since its text would be too small to read.
_MAX_SCALED_FIGURE_WIDTH = 480
_LATEX = str.maketrans(
    {special: f"\\{special}" for special in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "±": r"$\pm$", "Δ": r"$\Delta$"}
    | {"\xa0": "~"}
    | dict.fromkeys(map(chr, range(32)), " ")
)


class Page:
    def __init__(self, title: str) -> None:
        self.title = title
        self._parts = [f"<h1>{escape(title)}</h1>"]
        self._tables: dict[str, tuple[pd.DataFrame, str]] = {}

    def add_section(self, heading: str, introduction: str = "") -> None:
        self._parts.append(f"<h2>{escape(heading)}</h2>")
        if introduction:
            self.add_text(introduction)

    def add_text(self, text: str, is_lead: bool = False) -> None:
        """Add a paragraph. Text between backticks is rendered as code."""
        marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
        self._parts.append(f"<p{' class=lead' if is_lead else ''}>{marked}</p>")

    def add_html(self, html: str) -> None:
        """Add markup in which the caller has escaped all text."""
        self._parts.append(html)

    def add_figure(self, figure: "Figure", description: str) -> None:
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=160)
        source = f"data:image/png;base64,{base64.b64encode(image.getvalue()).decode()}"
        width = round(96 * figure.get_figwidth())
        css_class = "small" if width <= _MAX_SCALED_FIGURE_WIDTH else "wide"
        tag = f'<img class={css_class} alt="{escape(description)}" width="{width}" src="{source}">'
        self._parts.append(f"<div class=figure>{tag}</div>")

    def add_table(
        self,
        name: str,
        table: pd.DataFrame,
        digits: int = 3,
        display: pd.DataFrame | None = None,
        bold: pd.DataFrame | None = None,
    ) -> None:
        """Add a table. The CSV file holds `table` in full; the page and LaTeX hold `display`, or `table` rounded.

        `bold` is true for the cells to print in bold, and may lack some columns.
        """
        display = table if display is None else display
        cells = display.astype(object).map(lambda value: _format_cell(value, digits))
        is_bold = (pd.DataFrame() if bold is None else bold).reindex(
            display.index, columns=display.columns, fill_value=False
        )
        is_number = [_is_number(column) for _, column in cells.items()]
        self._tables[name] = (
            table,
            _render_latex(_escape_cells(cells, is_bold, _escape_latex, r"\textbf{{{}}}"), is_number),
        )
        header, *body = _escape_cells(cells, is_bold, escape, "<b>{}</b>")
        rows = [_render_html_row("th", header, is_number), *(_render_html_row("td", row, is_number) for row in body)]
        self._parts.append(f"<div class=table><table>{''.join(rows)}</table></div>")

    def write(self, directory: Path) -> Path:
        """Write report.html and tables/ in `directory`, and return the page's path."""
        for name, (table, latex) in self._tables.items():
            write_table(table, directory / "tables" / f"{name}.csv")
            write_text(directory / "tables" / f"{name}.tex", latex)
        self.write_html(path := directory / "report.html")
        return path

    def write_html(self, path: Path) -> None:
        head = (
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{escape(self.title)}</title><style>{_STYLE}</style>"
        )
        body = "\n".join(self._parts)
        write_text(path, f'<!DOCTYPE html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n')


def format_name(name: str) -> str:
    """Format an identifier such as "next_time+outcome" for display."""
    return name.replace("_", " ").replace("+", " + ")


def format_names(values: Iterable[str], plural: str) -> str:
    """Format distinct `values` for a title: "A, B and C", or "9 logs"."""
    *others, last = dict.fromkeys(values)
    if len(others) > 2:
        return f"{len(others) + 1} {plural}"
    return f"{', '.join(others)} and {last}" if others else last


def format_mean_std(mean: pd.Series, deviation: pd.Series) -> pd.Series:
    text = mean.map("{:.3f}".format) + deviation.map("\xa0±\xa0{:.3f}".format).where(deviation.notna(), "")
    return text.where(mean.notna())


def _format_cell(value: object, digits: int) -> str:
    return "" if pd.isna(value) else f"{value:z.{digits}f}" if isinstance(value, float) else str(value)


def _is_number(cells: pd.Series) -> bool:
    return all(re.fullmatch(r"[-\d.,%±\xa0]*", cell) for cell in cells)


def _escape_cells(
    cells: pd.DataFrame, is_bold: pd.DataFrame, escape_cell: Callable[[str], str], bold: str
) -> list[list[str]]:
    """Return the header and rows with each cell escaped by `escape_cell`, and bold cells wrapped in `bold`."""
    rows = [
        [bold.format(escape_cell(cell)) if mark else escape_cell(cell) for cell, mark in zip(row, marks, strict=True)]
        for row, marks in zip(cells.to_numpy(), is_bold.to_numpy(), strict=True)
    ]
    return [[escape_cell(str(name)) for name in cells.columns], *rows]


def _render_html_row(tag: str, cells: list[str], is_number: list[bool]) -> str:
    starts = (f"<{tag} class=number>" if number else f"<{tag}>" for number in is_number)
    return f"<tr>{''.join(f'{start}{cell}</{tag}>' for start, cell in zip(starts, cells, strict=True))}</tr>\n"


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX)


def _render_latex(cells: list[list[str]], is_number: list[bool]) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in cells)
    start = rf"\begin{{tabular}}{{{''.join('r' if number else 'l' for number in is_number)}}}"
    lines = [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, ""])
