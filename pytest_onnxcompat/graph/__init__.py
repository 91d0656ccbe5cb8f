"""ONNX graphs on their own, without torch."""
