"""OpenVINO on the CPU as a backend. Run with `pytest --onnx-backends=ort,openvino`."""

from dataclasses import dataclass

from pytest_onnxcompat import Backend, BackendUnavailable, OrtBackend


@dataclass(frozen=True)
class OpenVino(Backend):
    device: str = "CPU"

    # Gives the column its version, `affects=` its name, and the hint on how to install it.
    distributions = ("openvino",)

    def start(self):
        import openvino

        if self.device not in openvino.Core().available_devices:
            raise BackendUnavailable(f"OpenVINO finds no {self.device} device")
        return super().start()

    def load(self, path):
        import onnx
        import openvino

        graph = onnx.load(path, load_external_data=False).graph
        return openvino.Core().read_model(path), [output.name for output in graph.output]

    def compile(self, loaded, feeds):
        import openvino

        model, output_names = loaded
        # Left to itself, OpenVINO computes in half precision on processors that have it.
        settings = {"INFERENCE_PRECISION_HINT": "f32"}
        return openvino.Core().compile_model(model, self.device, settings), output_names

    def run(self, engine, feed):
        compiled, output_names = engine
        # OpenVINO may drop an input that is not used, and give one input several names.
        inputs = {port: feed[name] for port in compiled.inputs for name in port.names & feed.keys()}
        results = compiled(inputs)
        return [results[name] for name in output_names]


def pytest_onnx_backends():
    return {
        "openvino": OpenVino(),
        "ort-plain": OrtBackend(optimization="none"),
    }
