# A small grid on the demo log. Usage: ppm study configs/studies/demo.yaml --workers 2
data: [Demo]
backbones: [LSTM, CNN]
tasks:
  - [next_activity, remaining_time]
  - [next_activity, next_time, remaining_time]
mto: [EW, UW, CAGrad]
mto_grids: false
seeds: [42, 123]
baselines: [counting, boosting]
trainer: {max_epochs: 25}
