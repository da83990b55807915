# A short comparison of classifiers on the demo log. The outcome is whether a claim is rejected.
data:
  - name: Demo
    outcome: {contains: Reject claim}
prediction_points: 4
settings: 2
folds: 3
