# GreyReID's table 14: how the two feature maps are fused.
variants:
  concat:
    settings: {model.fusion: concat}
    paper: [85.5, 94.2]
  concat-se:
    settings: {model.fusion: concat-se}
    paper: [85.5, 94.1]
  product:
    settings: {model.fusion: product}
    paper: [85.8, 94.3]
  adaptive:
    settings: {model.fusion: adaptive}
    paper: [85.6, 94.5]
  sum:
    settings: {model.fusion: sum}
    paper: [85.6, 94.5]
