from ppm_lightning.models.backbones.base import Backbone
from ppm_lightning.models.backbones.cnn import CNN
from ppm_lightning.models.backbones.lstm import LSTM, SmallLSTM
from ppm_lightning.models.backbones.transformer import Transformer

__all__ = ["CNN", "LSTM", "Backbone", "SmallLSTM", "Transformer"]
