# A small, fast student of any trained model. Needs distill.teacher; labels are optional.
method: distill
data: {size: [128, 64]}
batch: {identities: 32, instances: 2, across_cameras: true, shrink: true}
augment: {flip: 0.5, shift: 0.06, erase: 0, jitter: 0.15}
model:
  backbone: mobilenetv4_conv_small.e2400_r224_in1k
  streams: [rgb]
  head: stripes
  parts: 2
  widths: [256]
optimizer:
  name: adamw
  lr: 7.0e-4
  norm_lr: 1.0e-2
  head_lr: 2.0e-3
  weight_decay: 0.05
  decay_norms: false
  schedule: linear
  warmup: 0.05
train: {steps: 10000, precision: bf16, eval_every: 2000, checkpoint_every: 1000}
