"""Reads ONNX models: picks a variant, parses its settings, and lifts its weights (see lift.py)."""
