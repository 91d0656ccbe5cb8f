"""onnxruntime with one wrong kernel. Like a real runtime, it starts without importing torch."""

from dataclasses import dataclass

import onnx
import onnxruntime

from pytest_onnxcompat import OrtBackend

PLANTED = "net.encoder.layer.3.intermediate.intermediate_act_fn"


@dataclass(frozen=True, kw_only=True)
class TanhGeluRuntime(OrtBackend):
    def load(self, path):
        model = onnx.load(path)
        for node in model.graph.node:
            if node.op_type == "Gelu" and any(
                PLANTED in entry.value for entry in node.metadata_props
            ):
                node.ClearField("attribute")
                node.attribute.append(onnx.helper.make_attribute("approximate", "tanh"))
        return onnxruntime.InferenceSession(model.SerializeToString())
