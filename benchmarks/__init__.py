"""Benchmarks against other libraries. Run `python -m benchmarks` from a clone.

A suite is a module with `run_suite(data_directory, quick)`, which yields one result per case.
`data_directory` holds synthetic images in Market-1501's layout, and `quick` selects tiny sizes.
"""
