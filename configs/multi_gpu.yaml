# Data-parallel training on four GPUs.
# Usage: ppm fit --config configs/multi_gpu.yaml --data BPIC12C
trainer:
  accelerator: gpu
  devices: 4
  strategy: ddp
  precision: bf16-mixed
  gradient_clip_val: 1.0
data:
  batch_size: 4096  # Events in the global batch, so about 1,024 on each device.
mto: CAGrad
