# GreyReID with a modern schedule, in a third of the paper's steps.
base: greyreid
batch: {identities: 64, instances: 2, across_cameras: true, shrink: true}
augment: {shift: 0.08, erase: 0.5, jitter: 0.2}
model: {pooling: gem, flip_average: true}
loss: {label_smoothing: 0.1}
optimizer:
  name: adamw
  lr: 3.5e-4
  head_lr: 1.4e-3
  weight_decay: 0.05
  decay_norms: false
  schedule: linear
  warmup: 0.1
train: {steps: 10100}
