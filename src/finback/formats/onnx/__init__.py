"""ONNX folders: finding the right one, reading its settings, and lifting its weights."""
