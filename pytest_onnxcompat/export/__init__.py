"""Turning a torch model into an ONNX file, or taking the user's own file."""
