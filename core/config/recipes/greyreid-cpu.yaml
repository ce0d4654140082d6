# A small self-supervised transformer: ten minutes on two CPU cores.
method: greyreid
data: {size: [196, 84], early_size: [112, 56], early_share: 0.75}
batch: {identities: 32, instances: 2, across_cameras: true, shrink: true}
augment: {flip: 0.5, erase: 0, jitter: 0.2, grey: 0.1}
model:
  backbone: vit_small_patch14_dinov2.lvd142m
  streams: [rgb]
  head: stripes
  parts: 2
  widths: []
  flip_average: true
loss: {label_smoothing: 0.1}
optimizer:
  name: adamw
  lr: 1.5e-4
  head_lr: 2.0e-3
  layer_decay: 0.8
  weight_decay: 0.05
  decay_norms: false
  schedule: linear
  warmup: 0.1
train: {steps: 640, precision: bf16, log_every: 10, eval_every: 320, checkpoint_every: 160}
