"""The `Estimator` interface, its calibration, and the baselines that implement it."""

from ppm_lightning.estimators.base import Baseline, Estimator
from ppm_lightning.estimators.boosting import Boosting, TabularFeatures
from ppm_lightning.estimators.counting import Counting
from ppm_lightning.estimators.kaplan_meier import KaplanMeier

__all__ = ["Baseline", "Boosting", "Counting", "Estimator", "KaplanMeier", "TabularFeatures"]
