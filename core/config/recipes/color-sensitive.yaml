# Color-Sensitive Re-ID as published: six stripes of a ResNet-50. Needs data.fakes.
method: color-sensitive
data: {size: [384, 192]}
batch: {identities: 24, instances: 8}
augment: {flip: 0.5, shift: 0.05, erase: 0.5}
model: {backbone: resnet50.tv_in1k, streams: [rgb], parts: 6}
color: {stage: full, fake_identities: 4, fake_colors: 7, fake_instances: 4}
loss: {triplet_weight: 1, margin: 0.1}
optimizer:
  name: sgd
  lr: 0.05
  head_lr: 0.5
  nesterov: true
  schedule: steps
  milestones: [0.266667, 0.533333, 0.8]  # every 4,000 steps
train: {steps: 15000}
