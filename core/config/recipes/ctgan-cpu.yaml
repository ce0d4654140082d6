# The colour translator, small enough for two CPU cores. Needs ctgan.reid_model.
base: ctgan
ctgan: {channels: 16, blocks: 2, critic_layers: 4, critic_steps: 1, color_weight: 3}
optimizer: {lr: 5.0e-4}
train: {steps: 1000, eval_every: 250, checkpoint_every: 250}
