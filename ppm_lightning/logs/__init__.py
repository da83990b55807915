"""Reading a file, query or DataFrame into a validated, ordered event table. This package does not import torch."""

from ppm_lightning.logs.conventions import Conventions
from ppm_lightning.logs.event_log import EventLog
from ppm_lightning.logs.options import ReadOptions
from ppm_lightning.logs.read import read_log
from ppm_lightning.logs.write import write_log

__all__ = ["Conventions", "EventLog", "ReadOptions", "read_log", "write_log"]
