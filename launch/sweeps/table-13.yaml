# GreyReID's table 13: grey copies as augmentation.
# Adding r copies per image makes a fraction r / (1 + r) of all images grey.
variants:
  ratio 0:
    settings: {model.streams: [rgb], model.widths: [1280], augment.grey: 0}
    paper: [78.5, 90.6]
  ratio 0.05:
    settings: {model.streams: [rgb], model.widths: [1280], augment.grey: 0.0476}
    paper: [78.5, 90.9]
  ratio 0.1:
    settings: {model.streams: [rgb], model.widths: [1280], augment.grey: 0.0909}
    paper: [77.7, 90.8]
  ratio 0.25:
    settings: {model.streams: [rgb], model.widths: [1280], augment.grey: 0.2}
    paper: [75.6, 90.2]
  ratio 1:
    settings: {model.streams: [rgb], model.widths: [1280], augment.grey: 0.5}
    paper: [68.7, 86.6]
