# Fine-tunes a trained model on a site's tracks, with no identity labels. Needs model.init.
base: finetune
method: self-train
data: {val_fraction: 0}
train: {steps: 350, checkpoint_every: 70}
