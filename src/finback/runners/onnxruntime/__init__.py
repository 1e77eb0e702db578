"""The runner for graphs that run in ONNX Runtime as they are."""
