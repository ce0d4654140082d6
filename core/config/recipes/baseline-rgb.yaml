# GreyReID's baseline: one ResNet-50 on RGB, with the full model's embedding dimension.
base: greyreid
model: {streams: [rgb], widths: [1280]}
