"""A backend that meets the machine's limits. Apart from the tests, so as to start without torch."""

import errno
import os
import resource
import signal
import tempfile
from dataclasses import dataclass

from pytest_onnxcompat import OrtBackend


@dataclass(frozen=True, kw_only=True)
class Starving(OrtBackend):
    how: str

    def run(self, engine, feed):
        # Only a lack of memory strikes as early as the graph that a worker starts with.
        if self.how != "memory" and next(iter(feed.values())).tolist() == [1, -2]:
            return super().run(engine, feed)
        match self.how:
            case "disk":
                raise RuntimeError("no engine") from OSError(errno.ENOSPC, "")
            case "memory":
                bytes(1 << 60)
            case "bad_alloc":
                raise RuntimeError("Exception during initialization: std::bad_alloc")
            case "abort":
                os.write(2, b"terminate called after throwing an instance of 'std::bad_alloc'\n")
                os._exit(134)
            case "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            case "signal" | "write":
                if self.how == "signal":
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
                with tempfile.TemporaryFile(dir=os.environ["TMPDIR"], buffering=0) as file:
                    file.write(b"engine")
        return []
