"""The comparison's config file."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ppm_lightning.errors import UserError
from ppm_lightning.study.spec_file import SpecFile
from ppm_lightning.training.options import Options

Classifier = Literal["LSTM", "DNN", "RF", "SVM", "MultiTask"]
DEEP, CLASSICAL, MULTI_TASK = ("LSTM", "DNN"), ("RF", "SVM"), "MultiTask"
PATIENCE = 5
# Defaults of the multi-task model, which `config` can override. Only the outcome is scored, so the time tasks use
# the cheaper point losses. Inter-case features are off, since the other classifiers have none.
MULTI_TASK_DEFAULTS = {
    "patience": PATIENCE,
    "min_improvement": 0.0,
    "step_budget": None,
    "model.learning_rate": 0.004,
    "model.rate_multipliers": False,
    "model.distributions": False,
    "data.context": False,
}
_PER_LOG = {"prediction_points": 1, "settings": 1, "folds": 2}
"""The keys that an entry of `data` may override for its log, with their minimum values."""


@dataclass
class OutcomeSpec(SpecFile):
    """An outcome comparison. Each entry of `data` declares its `outcome` and its `attributes`.

    Args:
        classifiers: The classifiers to compare.
        prediction_points: Each prefix length up to this one gets its own classifiers.
        settings: How many random settings the search tries for each classifier and point.
        folds: The folds of the cross-validation.
        keep_decided: Keep the prefixes that have already decided the outcome, as the paper does.
        seed: The seed of the folds, the search and the classifiers.
        name: The comparison's name in its storage.
    """

    classifiers: list[Classifier] = field(default_factory=lambda: ["LSTM", "DNN", "RF", "SVM", "MultiTask"])
    prediction_points: int = 10
    settings: int = 20
    folds: int = 10
    keep_decided: bool = False
    seed: int = 42
    name: str = "outcome"

    def validate(self) -> None:
        if not self.classifiers:
            raise UserError("'classifiers' is empty.")
        if not 0 <= self.seed < 2**32:
            raise UserError(f"'seed' must be in [0, 2**32); got {self.seed}.")

    def build_protocols(self) -> dict[str, "Protocol"]:
        """Return each log's protocol by log name, with only the options that the file sets."""
        entries: Any = self.data
        plain = replace(
            self, data=[{key: value for key, value in entry.items() if key not in _PER_LOG} for entry in entries]
        )
        # The paper also predicts at a case's last event, which decides the outcome of any rule.
        shared = {
            "data.keep_decided": self.keep_decided,
            "data.score_end": self.keep_decided,
            "seed_everything": self.seed,
        }
        protocols = {}
        for entry, (log, options) in zip(entries, plain.get_log_options().items(), strict=True):
            sizes = {name: entry.get(name, getattr(self, name)) for name in _PER_LOG}
            for name, minimum in _PER_LOG.items():
                if not isinstance(sizes[name], int) or sizes[name] < minimum:
                    raise UserError(f"{name!r} must be an integer >= {minimum}; got {sizes[name]!r}.")
            protocols[log] = Protocol(options | shared, self.seed, **sizes)
        return protocols


@dataclass
class Protocol:
    """How the classifiers are compared on one log. `options` are those of `ppm fit` for the multi-task model."""

    options: Options
    seed: int
    prediction_points: int
    settings: int
    folds: int
