"""The commands, as typed functions on one Typer app per module.

A function's docstring is its `--help` text and its entry in docs/reference/commands.md. Every
module here is imported at start-up, so each function imports its implementation when it runs.
"""
