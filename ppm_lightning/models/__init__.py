"""The backbones, soft parameter sharing, the network, its estimator and `MultiTaskModule`."""

from typing import TYPE_CHECKING

from ppm_lightning.lazy_import import make_lazy_getattr
from ppm_lightning.models.backbones import CNN, LSTM, Backbone, SmallLSTM, Transformer
from ppm_lightning.models.network import Network
from ppm_lightning.models.sharing import CrossStitch, MMoE, Sharing

if TYPE_CHECKING:
    from ppm_lightning.models.module import MultiTaskModule

__all__ = [
    "CNN",
    "LSTM",
    "Backbone",
    "CrossStitch",
    "MMoE",
    "MultiTaskModule",
    "Network",
    "Sharing",
    "SmallLSTM",
    "Transformer",
]
__getattr__ = make_lazy_getattr(__name__, {"MultiTaskModule": "module"})
