# GreyReID's table 11: the backbone.
variants:
  resnet50:
    settings: {model.backbone: resnet50.tv_in1k}
    paper: [85.6, 94.5]
  resnet101:
    settings: {model.backbone: resnet101.tv_in1k}
    paper: [87.9, 94.8]
