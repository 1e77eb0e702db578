"""Writes a model as an ONNX Runtime GenAI folder, for `finback build`."""
