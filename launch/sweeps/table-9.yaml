# GreyReID's table 9: grey against HSV.
variants:
  rgb + grey:
    settings: {model.streams: [rgb, grey], model.widths: [512, 256, 512]}
    paper: [85.6, 94.5]
  rgb + hsv:
    settings: {model.streams: [rgb, hsv], model.widths: [512, 256, 512]}
    paper: [83.6, 93.5]
