"""The command line, the built-in sweep spaces, and example files for clusters."""
