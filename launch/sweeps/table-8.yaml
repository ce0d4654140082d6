# GreyReID's table 8: whether the second stream needs to be grey.
variants:
  rgb baseline:
    settings: {model.streams: [rgb], model.widths: [1280]}
    paper: [78.5, 90.6]
  rgb + rgb:
    settings: {model.streams: [rgb, rgb], model.widths: [512, 256, 512]}
    paper: [85.1, 94.0]
  rgb + grey:
    settings: {model.streams: [rgb, grey], model.widths: [512, 256, 512]}
    paper: [85.6, 94.5]
