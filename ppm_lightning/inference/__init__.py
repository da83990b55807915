"""The predictor, and what follows from it: deadlines, suffixes, reasons, forecasts and simulations."""

from ppm_lightning.inference.predictor import Predictor

__all__ = ["Predictor"]
