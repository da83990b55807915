"""Spelling the parameters in the library's messages as command-line flags."""

import re

_GROUP_OPTIONS = r"(?:data|model|trainer|mto|optimizer|lr_scheduler)(?:\.\w+)*"
_COMMAND_OPTIONS = (
    "as_of calendar ckpt_path deadline explain host interval min_improvement moments name output patience port "
    "alarm_cost anomalies append ensemble_size freeze group_by keep_columns miss_cost pretrained scenario sla webhook "
    "refit refit_in_parallel refit_length seed_everything step_budget "
    "seed storage suffix table top weeks workers"
).split()
_PARAMETER = re.compile(rf"`({'|'.join([_GROUP_OPTIONS, *_COMMAND_OPTIONS])})(?:=([^`\n]+))?`")


def format_flags(message: str) -> str:
    """Replace `data.split` with --data.split, and `data.split=temporal` with --data.split temporal."""
    return _PARAMETER.sub(lambda match: f"--{match[1]} {match[2]}" if match[2] else f"--{match[1]}", message)
