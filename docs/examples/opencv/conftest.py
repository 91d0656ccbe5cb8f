"""OpenCV's DNN module as a backend. Run with `pytest --onnx-backends=ort,opencv`."""

from pytest_onnxcompat import Backend


class OpenCv(Backend):
    # Gives the column its version, `affects=` its name, and the hint on how to install it.
    distributions = ("opencv-python-headless", "opencv-python")

    def load(self, path):
        import cv2
        import onnx

        graph = onnx.load(path, load_external_data=False).graph
        return cv2.dnn.readNetFromONNX(str(path)), [output.name for output in graph.output]

    def run(self, engine, feed):
        net, output_names = engine
        for name, array in feed.items():
            net.setInput(array, name)
        return net.forward(output_names)


def pytest_onnx_backends():
    return {"opencv": OpenCv()}
