# The multi-task paper's recipe: its six event features, L1 losses in days, and plain Adam.
# Usage: ppm fit --config configs/paper/paper.yaml --data Sepsis
model:
  backbone: LSTM
  learning_rate: 0.001
  weight_decay: 0.0
  input_dropout: 0.0
  scale_time_losses: false
  rich_features: false
  skip_path: false
  average_weights: false
  follow_drift: false
  distributions: false
  rate_multipliers: false
data:
  attributes: []
  context: false
  batch_size: 512
trainer:
  max_epochs: 200
patience: 10
min_improvement: 0.0
step_budget: null
refit: false
refit_length: best_epoch
