# A subset of the paper's study: every backbone, task combination and method, on one log.
name: coverage
data: [P2P]
backbones: [LSTM, CNN, Transformer]
tasks: all
mto: all
mto_grids: false
seeds: [42]
config: ../plain.yaml
