"""The contents of a run directory: records, metrics, checkpoints and inputs."""
