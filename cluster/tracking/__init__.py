"""Experiment tracking: copies the records in a run directory to MLflow."""
