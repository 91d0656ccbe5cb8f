"""Backends that misbehave on demand. Where they do compute, onnxruntime does it."""

import ctypes
import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

from pytest_onnxcompat import Backend, BackendUnavailable, OrtBackend, Runtime, TrtBackend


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


class ConfigEcho(TrtBackend):
    """Fails its builds with the real builder configuration as the message."""

    def _build(self, library, model, profile):
        config, trt = self._configure(library, model.builder), library.trt
        raise RuntimeError(
            f"tf32={config.get_flag(trt.BuilderFlag.TF32)} "
            f"level={config.builder_optimization_level} "
            f"workspace={config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)}"
        )
