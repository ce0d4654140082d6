"""Models from other toolkits, as ONNX files or OpenVINO IR.

`importing` inspects a file through `graphs`, determines its `preprocessing`, and stores it as a
`network`.
"""
