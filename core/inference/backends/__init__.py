"""The runtimes that compute features from uint8 batches, behind the protocol `base.Backend`.

| Network | Device | Backend |
|---|---|---|
| A built-in architecture | CPU | `openvino.OpenVinoBackend` |
| Any other PyTorch network, or any on a GPU | CPU, GPU | `torch.TorchBackend` |
| An imported ONNX graph | CPU | `onnxruntime.OnnxRuntimeBackend` |
| An imported OpenVINO IR | CPU | `openvino.OpenVinoIrBackend` |
"""
