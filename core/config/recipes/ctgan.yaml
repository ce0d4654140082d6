# The colour translator of the Color-Sensitive paper. Needs ctgan.reid_model.
method: ctgan
data: {size: [128, 64]}
batch: {identities: 8, instances: 2}
augment: {flip: 0.5, erase: 0}
ctgan: {translator: dyer, garments: both, channels: 64, blocks: 6, critic_steps: 5}
optimizer: {name: adamw, lr: 1.0e-4, momentum: 0.5, weight_decay: 0, schedule: linear}
train: {steps: 200000, precision: fp32, eval_every: 2000, checkpoint_every: 2000}
