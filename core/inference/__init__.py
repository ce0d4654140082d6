"""Computes features from images.

`model.Model` selects a backend for its network and device. `batching` decodes images into uint8
batches and passes them to that backend.
"""
