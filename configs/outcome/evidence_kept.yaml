# As evidence.yaml, but prefixes with a decided outcome are kept, as in the paper.
data:
  - Review
  - Production
  - BPIC11
  - BPIC13I
  - {name: RoadTrafficFines, prediction_points: 6, settings: 2, folds: 5}
keep_decided: true
