# The default recipe with every method and the single-task models, on the nine logs.
name: methods
data: [P2P, Production, Helpdesk, Sepsis, BPIC20DD, BPIC20ID, BPIC15_1, BPIC12C, BPIC13I]
backbones: [SmallLSTM]
tasks: [[next_activity, next_time, remaining_time]]
mto: all
mto_grids: false
seeds: [42, 123]
