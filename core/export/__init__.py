"""Exports a model as an ONNX file, optionally quantised to int8."""
