"""An ONNX file as the model: what `model/` and `probes/eager/` are for torch."""
