# Color-Sensitive Re-ID for few identities and two CPU cores. Needs data.fakes from --strength 0.4.
base: color-sensitive
data: {size: [96, 48]}
batch: {identities: 16, instances: 2, across_cameras: true}
augment: {erase: 0}
model: {backbone: resnet18.tv_in1k}
color:
  fake_identities: 4
  fake_colors: 2
  fake_instances: 2
  fakes_show: new-people
  classify_fakes: true
optimizer: {name: adamw, lr: 5.0e-4, head_lr: 2.0e-3, weight_decay: 0.05, schedule: linear, warmup: 0.1}
train: {steps: 300, precision: bf16}
