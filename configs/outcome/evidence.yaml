# The protocol of Kratsch et al. (2020), shortened on the largest log. Prefixes with a decided outcome are excluded.
data:
  - Review
  - Production
  - BPIC11
  - BPIC13I
  - {name: RoadTrafficFines, prediction_points: 6, settings: 2, folds: 5}
