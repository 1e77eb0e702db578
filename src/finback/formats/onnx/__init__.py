"""Reads ONNX models: picks a variant, parses its settings, and extracts its weights."""
