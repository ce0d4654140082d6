# GreyReID's table 12: the embedding dimensions of the RGB, grey and joint branches.
variants:
  64 + 64 + 64:
    settings: {model.widths: [64, 64, 64]}
    paper: [81.1, 91.3]
  128 + 128 + 256:
    settings: {model.widths: [128, 128, 256]}
    paper: [85.0, 93.8]
  256 + 256 + 512:
    settings: {model.widths: [256, 256, 512]}
    paper: [85.8, 94.6]
  256 + 512 + 512:
    settings: {model.widths: [256, 512, 512]}
    paper: [86.0, 94.5]
  512 + 256 + 512:
    settings: {model.widths: [512, 256, 512]}
    paper: [85.6, 94.5]
  512 + 512 + 512:
    settings: {model.widths: [512, 512, 512]}
    paper: [85.8, 94.3]
