"""The worklist's HTML: one document with inline style and script, and no external resources."""

import base64
import hashlib
import json
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from ppm_lightning.atomic_io import write_text
from ppm_lightning.console import format_message
from ppm_lightning.report.worklist import content
from ppm_lightning.report.worklist.snapshot import Snapshot

MAX_EXPLAINED_CASES = 1000
"""Reasons are slow to compute, so by default a file has them only for this many of the most urgent cases."""
_SCRIPTS = ["common.js", "charts.js", "case.js", "list.js", "main.js"]


def write_worklist(snapshot: Snapshot, path: Path, title: str, explain_all: bool = False) -> None:
    case_ids = content.get_open_cases(snapshot)["case_id"].tolist()
    embedded = {
        "overview": content.build_overview(snapshot),
        "status": {"model": content.describe_model(snapshot.model, snapshot.predict_options), "warnings": []},
        "details": content.build_details(snapshot, case_ids, None if explain_all else MAX_EXPLAINED_CASES),
        "forecast": content.build_forecast(lambda: snapshot.forecast),
        "unexplained_note": format_message(
            "This file has the reasons and likely steps of the most urgent cases. Add `explain` to get all."
        ),
    }
    write_text(path, render_worklist(title, embedded))


def render_worklist(title: str, embedded: dict[str, Any] | None = None) -> str:
    """Return the HTML. Without `embedded` data, the page polls the service that served it."""
    style, script = _read_asset("style.css"), "\n".join(map(_read_asset, _SCRIPTS))
    # The Content Security Policy allows only this style and this script, whatever a log's text contains.
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; img-src data:; "
        f"connect-src '{'none' if embedded else 'self'}'; base-uri 'none'; form-action 'none'"
    )
    # With "<" escaped, no text can close the script element.
    data = to_json({"title": title, "embedded": embedded}).replace("<", r"\u003c")
    return Template(_read_asset("page.html")).substitute(policy=policy, style=style, script=script, data=data)


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
