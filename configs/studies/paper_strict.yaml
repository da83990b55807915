# The paper's experiment under the strict split. BPIC13I and Production span too little time for that split.
name: paper_strict
data:
  - {name: P2P, split: strict}
  - {name: Helpdesk, split: strict}
  - {name: Sepsis, split: strict}
  - {name: BPIC20DD, split: strict}
  - {name: BPIC20ID, split: strict}
  - {name: BPIC15_1, split: strict}
  - {name: BPIC12C, split: strict}
backbones: [LSTM, CNN, Transformer]
tasks: all
mto: [EW, Scalarization, DWA, RLW, UW, UWO, UWSO, GLS, GradNorm, GradDrop, PCGrad, CAGrad, IMTL, NashMTL]
learning_rates: [0.0001, 0.001, 0.01]
seeds: [42, 123, 2025]
config: ../paper/paper.yaml
