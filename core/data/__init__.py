"""Datasets: indexing, validation, splitting, provenance, and loading into batches."""
