# The multi-task paper's full experiment.
name: paper
data: [P2P, Production, Helpdesk, Sepsis, BPIC20DD, BPIC20ID, BPIC15_1, BPIC12C, BPIC13I]
backbones: [LSTM, CNN, Transformer]
tasks: all
mto: [EW, Scalarization, DWA, RLW, UW, UWO, UWSO, GLS, GradNorm, GradDrop, PCGrad, CAGrad, IMTL, NashMTL]
learning_rates: [0.0001, 0.001, 0.01]
seeds: [42, 123, 2025]
config: ../paper/paper.yaml
