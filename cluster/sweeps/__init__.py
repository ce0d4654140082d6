"""Hyperparameter searches and grids, on Ray Tune."""
