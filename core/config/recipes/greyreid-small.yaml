# The paper's model, small enough for a laptop: two ResNet-18 streams at 128×64.
base: greyreid
data: {size: [128, 64]}
batch: {identities: 32, instances: 2, shrink: true}
augment: {erase: 0}
model: {backbone: resnet18.tv_in1k, pooling: gem, flip_average: true}
loss: {label_smoothing: 0.1}
optimizer: {name: adamw, lr: 5.0e-4, head_lr: 2.0e-3, weight_decay: 0.05, schedule: linear, warmup: 0.1}
train: {steps: 500, precision: bf16, log_every: 10, eval_every: 250, checkpoint_every: 100}
