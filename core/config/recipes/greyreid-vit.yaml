# The transformer of greyreid-cpu, trained to the paper's accuracy: about an hour on two CPU cores.
base: greyreid-cpu
data: {early_size: [126, 70]}
augment: {shift: 0.07, erase: 0.5}
train: {steps: 4200, log_every: 50, eval_every: 1000, checkpoint_every: 250}
