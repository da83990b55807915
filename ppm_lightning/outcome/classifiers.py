"""The paper's four classifiers: random forest, SVM, LSTM and feed-forward network."""

import copy
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
import torch
from lightning import LightningModule
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC
from torch import Tensor, nn
from torch.nn import functional as F

from ppm_lightning.models import backbones
from ppm_lightning.models.dropout import Dropout
from ppm_lightning.outcome.encoding import EncodedPrefixes
from ppm_lightning.outcome.spec import PATIENCE
from ppm_lightning.training.callbacks import RelativeEarlyStopping, ThrottledCheckpoint
from ppm_lightning.training.trainer import NO_OUTPUT_OPTIONS, make_trainer

_MAX_CASES_PER_TREE = 20_000
_MAX_EXACT_SVM_CASES, _NYSTROEM_COMPONENTS = 10_000, 200
_MAX_EPOCHS, _MAX_STEPS_PER_EPOCH = 100, 50
_EVALUATION_BATCH_SIZE = 4096


@dataclass
class Examples:
    features: EncodedPrefixes
    labels: np.ndarray


@dataclass
class PrefixClassifier(ABC):
    """A classifier for prefixes of one length.

    Attributes:
        setting: The hyperparameters that `suggest` sampled.
        class_count: The number of classes.
        seed: The random seed.
        accelerator: The accelerator on which a network trains.
        note: The approximation that `fit` used for a large log, if any.
    """

    setting: dict[str, Any]
    class_count: int
    seed: int
    accelerator: str
    note: str = ""

    @staticmethod
    @abstractmethod
    def suggest(trial: optuna.Trial) -> None:
        """Sample a setting as the parameters of `trial`."""

    @abstractmethod
    def fit(self, examples: Examples, is_validation: np.ndarray) -> None: ...

    @abstractmethod
    def predict_scores(self, features: EncodedPrefixes) -> np.ndarray:
        """Return a score for each prefix and class. The predicted class has the highest."""


class RF(PrefixClassifier):
    @staticmethod
    def suggest(trial: optuna.Trial) -> None:
        trial.suggest_int("n_estimators", 50, 300, log=True)
        trial.suggest_categorical("max_depth", [8, 16, 32, None])
        trial.suggest_int("min_samples_leaf", 1, 10, log=True)
        trial.suggest_float("feature_power", 0.4, 0.7)

    def fit(self, examples: Examples, is_validation: np.ndarray) -> None:
        setting, is_large = dict(self.setting), len(examples.labels) > _MAX_CASES_PER_TREE
        self.note = f"each tree draws {_MAX_CASES_PER_TREE:,} cases" if is_large else ""
        self._forest = RandomForestClassifier(
            max_features=round(examples.features.feature_count ** setting.pop("feature_power")),
            max_samples=_MAX_CASES_PER_TREE if is_large else None,
            random_state=self.seed,
            n_jobs=torch.get_num_threads(),  # The worker's thread count.
            **setting,
        ).fit(examples.features.to_csr(), examples.labels)

    def predict_scores(self, features: EncodedPrefixes) -> np.ndarray:
        return self._forest.predict_proba(features.to_csr())


class SVM(PrefixClassifier):
    """An RBF SVM. The exact fit is quadratic in the case count, so large logs use a Nyström approximation."""

    @staticmethod
    def suggest(trial: optuna.Trial) -> None:
        trial.suggest_float("C", 0.1, 100, log=True)
        trial.suggest_float("gamma_factor", 0.1, 3, log=True)

    def fit(self, examples: Examples, is_validation: np.ndarray) -> None:
        matrix = examples.features.to_csr()
        variance = float(matrix.power(2).mean(0).sum() - np.square(matrix.mean(0)).sum())
        gamma = self.setting["gamma_factor"] / max(variance, 1e-6)
        if len(examples.labels) <= _MAX_EXACT_SVM_CASES:
            self._svm = SVC(C=self.setting["C"], gamma=gamma)
        else:
            self.note = f"approximate: a Nyström kernel of {_NYSTROEM_COMPONENTS} cases"
            kernel = Nystroem(gamma=gamma, n_components=_NYSTROEM_COMPONENTS, random_state=self.seed)
            self._svm = make_pipeline(kernel, LinearSVC(C=self.setting["C"], dual=False, tol=1e-3))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self._svm.fit(matrix, examples.labels)

    def predict_scores(self, features: EncodedPrefixes) -> np.ndarray:
        margins = self._svm.decision_function(features.to_csr())
        return np.stack([-margins, margins], 1) if self.class_count == 2 else margins


class _NeuralClassifier(PrefixClassifier):
    @staticmethod
    def suggest(trial: optuna.Trial) -> None:
        trial.suggest_categorical("width", [32, 64, 128])
        trial.suggest_int("layers", 1, 2)
        trial.suggest_float("dropout", 0, 0.5)
        trial.suggest_float("learning_rate", 1e-3, 1e-2, log=True)
        trial.suggest_categorical("batch_size", [32, 64, 128])

    @abstractmethod
    def _build_body(self, width: int, layers: int, dropout: float) -> tuple[nn.Module, int]:
        """Return a module from (cases, events, input_width) to (cases, events, `width`), and input_width."""

    def _reshape_features(self, features: EncodedPrefixes) -> EncodedPrefixes:
        """Return `features` in the layout that the body expects."""
        return features

    def fit(self, examples: Examples, is_validation: np.ndarray) -> None:
        torch.manual_seed(self.seed)
        features, setting = self._reshape_features(examples.features), self.setting
        body, input_width = self._build_body(setting["width"], setting["layers"], setting["dropout"])
        class_counts = np.bincount(examples.labels, minlength=self.class_count)
        self._model = _ClassifierModule(features, input_width, body, setting, class_counts)
        checkpoint = ThrottledCheckpoint("val/loss", None, lambda: copy.deepcopy(self._model.state_dict()))
        options = {"accelerator": self.accelerator, "max_epochs": _MAX_EPOCHS}
        trainer = make_trainer(options | NO_OUTPUT_OPTIONS, [RelativeEarlyStopping("val/loss", PATIENCE), checkpoint])
        batch_size = max(setting["batch_size"], math.ceil(len(features) / _MAX_STEPS_PER_EPOCH))
        trainer.fit(
            self._model,
            _BatchLoader(features[~is_validation], examples.labels[~is_validation], batch_size),
            _BatchLoader(features[is_validation], examples.labels[is_validation], _EVALUATION_BATCH_SIZE),
        )
        self._model.load_state_dict(checkpoint.best_model or {})

    @torch.inference_mode()
    def predict_scores(self, features: EncodedPrefixes) -> np.ndarray:
        features = self._reshape_features(features)
        chunks = (
            torch.from_numpy(array).split(_EVALUATION_BATCH_SIZE) for array in (features.indices, features.values)
        )
        return torch.cat(list(map(self._model.eval(), *chunks))).log_softmax(-1).numpy()


class LSTM(_NeuralClassifier):
    def _build_body(self, width: int, layers: int, dropout: float) -> tuple[nn.Module, int]:
        body = backbones.LSTM(width, layers, dropout)
        return body, body.input_width


class DNN(_NeuralClassifier):
    def _reshape_features(self, features: EncodedPrefixes) -> EncodedPrefixes:
        return features.flatten()

    def _build_body(self, width: int, layers: int, dropout: float) -> tuple[nn.Module, int]:
        hidden = (nn.Sequential(nn.ReLU(), Dropout(dropout), nn.Linear(width, width)) for _ in range(layers))
        return nn.Sequential(*hidden, nn.ReLU()), width


class _ClassifierModule(LightningModule):
    def __init__(
        self, features: EncodedPrefixes, input_width: int, body: nn.Module, setting: dict, class_counts: np.ndarray
    ) -> None:
        super().__init__()
        self.learning_rate = setting["learning_rate"]
        # Equivalent to a linear layer on the sparse feature vectors.
        self.input_layer = nn.EmbeddingBag(features.width, input_width, mode="sum")
        nn.init.normal_(self.input_layer.weight, std=features.indices.shape[2] ** -0.5)
        self.body = body
        self.head = nn.Sequential(Dropout(setting["dropout"]), nn.Linear(setting["width"], len(class_counts)))
        self.log_prior = nn.Buffer(torch.tensor(class_counts + 1.0).float().log())
        self._losses: list[Tensor] = []

    def forward(self, indices: Tensor, values: Tensor) -> Tensor:
        events = self.input_layer(indices.flatten(0, 1), per_sample_weights=values.flatten(0, 1))
        return self.head(self.body(events.unflatten(0, indices.shape[:2]))[:, -1]) + self.log_prior

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(*batch[:2]), batch[2])

    def validation_step(self, batch: list[Tensor]) -> None:
        self._losses.append(F.cross_entropy(self(*batch[:2]), batch[2], reduction="none"))

    def on_validation_epoch_end(self) -> None:
        self.log("val/loss", torch.cat(self._losses).mean())
        self._losses = []

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.learning_rate, fused=True)


class _BatchLoader:
    def __init__(self, features: EncodedPrefixes, labels: np.ndarray, batch_size: int) -> None:
        self.tensors = [torch.from_numpy(array) for array in (features.indices, features.values, labels)]
        self.batch_size = batch_size

    def __len__(self) -> int:
        return math.ceil(len(self.tensors[0]) / self.batch_size)

    def __iter__(self) -> Iterator[list[Tensor]]:
        for cases in torch.randperm(len(self.tensors[0])).split(self.batch_size):
            yield [tensor.index_select(0, cases) for tensor in self.tensors]
