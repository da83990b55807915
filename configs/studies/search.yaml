# A search for the best model: TPE proposes settings, and the median rule prunes trials.
data: [Demo]
backbones: [LSTM, CNN]
mto: [EW, UW]
search:
  trials: 20
  minutes: 5
  space:
    model.learning_rate: {low: 0.0005, high: 0.02, log: true}
    model.input_dropout: {low: 0.0, high: 0.3}
    model.backbone.width: [64, 128]  # Applies to the LSTM.
    model.backbone.filters: [32, 64]  # Applies to the CNN.
