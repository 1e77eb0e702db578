"""Lowering a graph to an ONNX Runtime GenAI folder."""
