"""Variants of onnxruntime that no machine without a GPU has."""

from pytest_onnxcompat import OrtBackend


class ZeroOrt(OrtBackend):
    def run(self, engine, feed):
        return [output * 0 for output in super().run(engine, feed)]


class TanhProvider(OrtBackend):
    """Says that its first provider took every Tanh and Mul, which really ran on the CPU."""

    def _placement(self, engine):
        idle, cpu = self.providers
        nodes = super()._placement(engine)[cpu]
        taken = [node for node in nodes if node[1] in ("Tanh", "Mul")]
        return {idle: taken, cpu: [node for node in nodes if node not in taken]}
