"""Service-level agreements: their file format and their clock. This package does not import torch."""

from ppm_lightning.sla.clock import Clock
from ppm_lightning.sla.definition import Sla, SlaSource

__all__ = ["Clock", "Sla", "SlaSource"]
