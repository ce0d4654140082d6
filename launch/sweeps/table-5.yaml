# GreyReID's table 5: the two kinds of loss.
variants:
  triplet only:
    settings: {loss.cross_entropy_weight: 0, loss.triplet_weight: 1}
    paper: [75.6, 89.6]
  cross-entropy only:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 0}
    paper: [83.8, 93.7]
  both:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 1}
    paper: [85.6, 94.5]
