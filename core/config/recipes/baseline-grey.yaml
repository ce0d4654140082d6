# GreyReID's baseline on grey images.
base: baseline-rgb
model: {streams: [grey]}
