# Fine-tunes a trained model on your data, keeping its architecture. Needs model.init.
data: {val_fraction: 0.1}
batch: {identities: 32, instances: 2, across_cameras: true, shrink: true}
augment: {flip: 0.5, erase: 0.5, jitter: 0.2}
model: {init: MODEL, pretrained: false}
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
train: {steps: 1000, precision: bf16, log_every: 10, eval_every: 250, checkpoint_every: 250}
