# GreyReID's table 7: the triplet weight λ.
variants:
  triplet only:
    settings: {loss.cross_entropy_weight: 0, loss.triplet_weight: 1}
    paper: [75.6, 89.6]
  cross-entropy only:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 0}
    paper: [83.8, 93.7]
  lambda 0.2:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 0.2}
    paper: [83.9, 93.4]
  lambda 0.5:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 0.5}
    paper: [84.7, 93.9]
  lambda 0.8:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 0.8}
    paper: [85.4, 94.3]
  lambda 1.0:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 1.0}
    paper: [85.6, 94.5]
  lambda 1.5:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 1.5}
    paper: [85.5, 94.1]
  lambda 2.0:
    settings: {loss.cross_entropy_weight: 1, loss.triplet_weight: 2.0}
    paper: [84.6, 93.3]
