# A minimal recipe for comparing MTO methods: L1 losses, no context, no drift correction, and float32 on every device.
data: {context: false}
model: {distributions: false, follow_drift: false, learning_rate: 0.003, rate_multipliers: false}
trainer: {precision: 32-true}
patience: 10
min_improvement: 0.0
step_budget: null
refit_length: best_epoch
