# The paper's recipe with its learning rates and seeds, limited to five methods, one backbone and the smaller logs.
name: evidence
data: [P2P, Production, Helpdesk, Sepsis]
backbones: [LSTM]
tasks: [[next_activity, next_time, remaining_time]]
mto: [EW, UW, GLS, GradDrop, PCGrad]
mto_grids: false
learning_rates: [0.0001, 0.001, 0.01]
seeds: [42, 123, 2025]
config: ../paper/paper.yaml
