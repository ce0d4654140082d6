"""Backbones: timm models and AlexNet, adapted to return a feature map and a class token."""
