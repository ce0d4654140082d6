# GreyReID's table 10: the weights of the grey conversion.
variants:
  perceptual:
    settings: {model.grey_weights: [0.299, 0.587, 0.114]}
    paper: [85.6, 94.5]
  equal:
    settings: {model.grey_weights: [0.333333, 0.333333, 0.333333]}
    paper: [85.8, 94.3]
