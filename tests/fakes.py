"""Backends that misbehave on demand. Where they do compute, onnxruntime does it."""

import contextlib
import ctypes
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from pytest_onnxcompat import Backend, BackendUnavailable, OrtBackend, Runtime, TrtBackend
from pytest_onnxcompat.backends.evaluator import EvaluatorBackend


@dataclass(frozen=True)
class Fake(Backend):
    stage: str | None = None  # where it misbehaves
    how: str = "error"  # error, crash, exit, hang or unavailable
    batch: int | None = None  # misbehave in `run` only at this batch size
    offsets: tuple = ()  # added to the outputs, in order
    version: str = "1.0"
    cannot_run: str | None = None
    installed: bool = True
    pid_file: str | None = None

    distributions = ("fake-runtime", "fake-rival")

    def is_installed(self):
        return self.installed

    def start(self):
        self._enter("start")
        return Runtime("fake-runtime", self.version, cannot_run=self.cannot_run)

    def load(self, path):
        self._enter("load")
        return OrtBackend().load(path)

    def compile(self, loaded, feeds):
        self._enter("compile")
        return loaded

    def run(self, engine, feed):
        if self.batch is None or len(next(iter(feed.values()))) == self.batch:
            self._enter("run")
        outputs = list(OrtBackend().run(engine, feed))
        for index, offset in enumerate(self.offsets):
            outputs[index] = outputs[index] + outputs[index].dtype.type(offset)
        return outputs

    def _enter(self, stage):
        os.write(1, f"runtime chatter in {stage}\n".encode())
        if stage != self.stage:
            return
        if self.pid_file:
            Path(self.pid_file).write_text(str(os.getpid()))
        if self.how == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        elif self.how == "exit":
            os._exit(7)
        elif self.how == "hang":
            ctypes.PyDLL(None).sleep(1000)  # as native code does: without releasing the GIL
        elif self.how == "unavailable":
            raise BackendUnavailable("no accelerator here")
        print("last words", file=sys.stderr)
        raise RuntimeError("Frobnicate is not supported")


@dataclass(frozen=True)
class Tiring(Fake):
    """Misbehaves from an engine's second run on."""

    stage: str = "again"

    def run(self, engine, feed):
        if hasattr(engine, "has_run"):
            self._enter("again")
        engine.has_run = True
        return super().run(engine, feed)


class CosineEvaluator(EvaluatorBackend):
    """Gives the cosine of its input, whatever the graph is."""

    def run(self, engine, feed):
        import numpy as np

        return [np.cos(x) for x in feed.values()]


class DeviceEcho(Fake):
    """Reports the GPUs that its process was left as its version."""

    def start(self):
        return Runtime("fake-runtime", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))


class ConfigEcho(TrtBackend):
    """Fails its builds with the real builder configuration as the message."""

    def _build(self, library, model, profile):
        config, trt = self._configure(library, model.builder), library.trt
        raise RuntimeError(
            f"tf32={config.get_flag(trt.BuilderFlag.TF32)} "
            f"level={config.builder_optimization_level} "
            f"workspace={config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)}"
        )


@dataclass(frozen=True)
class BadFusion(Backend):
    """Computes the wrong function wherever it can fuse a Tanh into the Neg that alone reads it."""

    def load(self, path):
        import onnx
        import onnxruntime

        model = onnx.load(path)
        made_by = {name: node for node in model.graph.node for name in node.output}
        exposed = {output.name for output in model.graph.output}
        for node in model.graph.node:
            before = made_by.get(node.input[0]) if node.op_type == "Neg" else None
            if before and before.op_type == "Tanh" and before.output[0] not in exposed:
                node.op_type = "Exp"
        return onnxruntime.InferenceSession(model.SerializeToString())

    def run(self, engine, feed):
        return engine.run(None, feed)


@dataclass(frozen=True)
class WrongBesideNoise(Backend):
    """Spoils the first output, but only in a graph that draws random numbers."""

    loses_it_at: int | None = None  # the batch size at which it drops that output instead

    def load(self, path):
        import onnx

        draws = any(node.op_type.startswith("Random") for node in onnx.load(path).graph.node)
        return OrtBackend().load(path), draws

    def run(self, engine, feed):
        first, *rest = OrtBackend().run(engine[0], feed)
        if self.loses_it_at:
            return rest if engine[1] and len(first) == self.loses_it_at else [first, *rest]
        return [first + 100 * engine[1], *rest]


@dataclass(frozen=True)
class Hiccup(Fake):
    """Goes wrong once, on an engine's nth call. The same call again is right."""

    nth: int = 1

    def run(self, engine, feed):
        engine.calls = getattr(engine, "calls", 0) + 1
        outputs = super().run(engine, feed)
        if engine.calls == self.nth and self.how == "error":
            raise RuntimeError("misaligned address")
        return [x * float("nan") for x in outputs] if engine.calls == self.nth else outputs


class NeedsTokens(Fake):
    def run(self, engine, feed):
        if "mask" in feed and not feed["mask"].any(-1).all():
            raise RuntimeError("an empty sequence")
        return super().run(engine, feed)


class NoPieces(Fake):
    def run(self, engine, feed):
        if "x" not in feed:
            raise RuntimeError("no such kernel")
        return super().run(engine, feed)


def compile_with_cache(backend, path, size, cache, version=None, has_compiler=True):
    """How often the runtime really built, and what the engine makes of ones."""
    import numpy as np

    runtime, feed = backend.start(), {"x": np.ones(size, np.float32)}
    kind = type(backend)
    build = "_build" if kind is TrtBackend else "_compiled_machine"
    with contextlib.ExitStack() as patches:
        spy = mock.patch.object(kind, build, autospec=True, side_effect=getattr(kind, build))
        builds = patches.enter_context(spy)
        if version and kind is TrtBackend:
            patches.enter_context(mock.patch.dict(vars(runtime), version=version))
        elif version:
            patches.enter_context(
                mock.patch(f"{kind.__module__}.installed_version", return_value=version)
            )
        if not has_compiler:
            patches.enter_context(mock.patch.dict(os.environ, PATH=""))
        engine = backend.compile(backend._load_with_cache(path, cache), [feed])
    return builds.call_count, None if runtime.cannot_run else backend.run(engine, feed)[0].tolist()


class StaticOrt(OrtBackend):
    """Says that it compiles for each shape, as TVM can be told to."""

    static_shapes = True
