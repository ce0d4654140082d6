from timm.models import register_model
from torch import nn


@register_model
def speck(pretrained=False, **options):
    """The fixtures' backbone, small enough to commit. timm takes its name from this function."""
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
