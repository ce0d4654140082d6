# GreyReID as published: two ResNet-50 streams at 384×128, 300 epochs of Market-1501.
method: greyreid
data: {size: [384, 128]}
batch: {identities: 32, instances: 4}
augment: {flip: 0.5, erase: 0.5}
model:
  backbone: resnet50.tv_in1k
  streams: [rgb, grey]
  widths: [512, 256, 512]
  parts: 2
  fusion: sum
loss: {triplet_weight: 1, margin: 0.3}
optimizer: {name: sgd, lr: 0.01, momentum: 0.9, weight_decay: 5.0e-4, schedule: steps}
train: {steps: 30300}
