"""The process map of `ppm inspect --map`."""

import re
import shutil
from pathlib import Path

import pandas as pd

from ppm_lightning.atomic_io import open_atomically
from ppm_lightning.errors import UserError
from ppm_lightning.logs.event_log import EventLog
from ppm_lightning.logs.formats.ocel import import_pm4py

_MAP_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_MAP_ACTIVITIES, _MAX_MAP_EDGES = 40, 60


def draw_process_map(log: EventLog, path: Path) -> None:
    """Draw the directly-follows graph of the most frequent activities and edges with pm4py."""
    if path.suffix.lower() not in _MAP_SUFFIXES:
        raise UserError(f"Cannot infer the image format of {path}. End its name in {' or '.join(_MAP_SUFFIXES)}.")
    if shutil.which("dot") is None:
        raise UserError("Drawing the map needs Graphviz's `dot` program. Install graphviz with apt, brew or conda.")
    import_pm4py()
    from pm4py.visualization.dfg import visualizer

    counts = log.events["activity"].value_counts().head(_MAX_MAP_ACTIVITIES)
    # pm4py does not escape labels, so it draws placeholders, which are replaced below.
    placeholders = {activity: f"activity {index}" for index, activity in enumerate(counts.index)}
    nodes = log.events["activity"].map(placeholders)
    cases = nodes.groupby(log.events["case_id"], sort=False)
    edges = pd.DataFrame({"from": nodes, "to": cases.shift(-1)}).value_counts().head(_MAX_MAP_EDGES)
    if edges.empty:
        raise UserError("No case has two events, so there is no map to draw.")
    parameters = {
        **{"format": path.suffix.lower()[1:], "bgcolor": "white", "rankdir": "TB"},
        "start_activities": cases.first(skipna=False).value_counts().to_dict(),
        "end_activities": cases.last(skipna=False).value_counts().to_dict(),
    }
    graph = visualizer.apply(
        edges.to_dict(), activities_count=counts.rename(placeholders).to_dict(), parameters=parameters
    )
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    labels = {placeholder: activity.translate(escapes) for activity, placeholder in placeholders.items()}
    # A single pass, since an activity's name may equal another's placeholder.
    graph.body = [
        re.sub(r'(?<=label=")activity \d+(?= \()', lambda match: labels[match[0]], line) for line in graph.body
    ]
    with open_atomically(path) as temporary_path:
        temporary_path.write_bytes(graph.pipe())
