# The full protocol of Kratsch et al. (2020). Each public log has a default outcome rule and attributes.
data: [Review, Production, BPIC11, BPIC13I, {name: RoadTrafficFines, prediction_points: 6}]
prediction_points: 10
settings: 20
folds: 10
keep_decided: true
