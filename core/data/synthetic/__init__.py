"""Procedurally generated pedestrians, for the demo and the tests."""
