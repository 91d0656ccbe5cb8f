"""onnxruntime-web's WebAssembly build, in a Node.js process."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ..core.result import Cell, Fault, Runtime
from .base import Array, Feed
from .builtin import Alternative, BuiltinBackend
from .ort import check_optimization, less_optimised, refusal

_PACKAGE = "onnxruntime-web"
# A request is a line of JSON, and so is its reply. Tensors go through files in the working folder.
_SERVER = """
const fs = require("fs");
const [folder, python] = process.argv.slice(1);
// On a thread of its own, since the runtime may never give this one back.
const watch = `const first = process.ppid;
  setInterval(() => {
    try { process.kill(${python}, 0); if (process.ppid === first) return; } catch {}
    process.kill(process.pid, "SIGKILL");
  }, 200);`;
new (require("worker_threads").Worker)(watch, { eval: true }).unref();

const ort = require(require.resolve("onnxruntime-web", { paths: [folder] }));
ort.env.wasm.numThreads = 1;
const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const sessions = new Map();

function read({ type, dims, file, texts }) {
  if (texts) return new ort.Tensor("string", texts, dims);
  if (!ARRAYS[type]) throw new Error(`JavaScript has no tensor of type ${type}`);
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(fs.readFileSync(file)).buffer), dims);
}

function write({ type, dims, data }, index) {
  if (type === "string") return { type, dims, texts: data };
  fs.writeFileSync(`output${index}`, new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
  return { type, dims, file: `output${index}` };
}

const requests = {
  async load({ id, path, weights, level, unused }) {
    for (const old of unused) await sessions.get(old).release(), sessions.delete(old);
    const externalData = weights.map(([path, file]) => ({ path, data: fs.readFileSync(file) }));
    const options = { executionProviders: ["wasm"], graphOptimizationLevel: level, externalData };
    sessions.set(id, await ort.InferenceSession.create(fs.readFileSync(path), options));
  },
  async run({ id, feed }) {
    const session = sessions.get(id);
    const results = await session.run(Object.fromEntries(feed.map(([n, x]) => [n, read(x)])));
    return session.outputNames.map((name, index) => write(results[name], index));
  },
};

(async () => {
  for await (const line of require("readline").createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    const reply = await requests[request.method](request).then(
      (value) => ({ value }),
      (error) => ({
        error: error instanceof Error ? error.message : `an exception in WebAssembly (${error})`,
        is_fatal: !(error instanceof Error) || error instanceof WebAssembly.RuntimeError,
      }),
    );
    process.stdout.write(`\\n@reply ${JSON.stringify(reply)}\\n`);
  }
})();
"""


@dataclass(frozen=True, kw_only=True)
class OrtWebBackend(BuiltinBackend):
    """onnxruntime-web, from the `node_modules` of `folder`, the current one, or one above them."""

    optimization: str = "all"
    folder: str | os.PathLike[str] | None = field(default=None, compare=False)

    distributions = (_PACKAGE,)
    _takes_any_gpu = False
    _family = "onnxruntime"

    def __post_init__(self) -> None:
        if self.version is not None or self.python is not None:
            raise ValueError(f"ort-web runs the project's own release: npm install {_PACKAGE}@...")
        check_optimization(self.optimization)
        # Found now, since a test may change the current folder.
        package = _package(self.folder)
        object.__setattr__(self, "folder", package.parents[1] if package else self.folder)

    @property
    def install_hint(self) -> str:
        return f"{'' if shutil.which('node') else 'install Node.js, and '}npm install {_PACKAGE}"

    def is_installed(self) -> bool:
        return bool(_package(self.folder) and shutil.which("node"))

    def start(self) -> Runtime:
        manifest = json.loads(Path(_package(self.folder) or "", "package.json").read_bytes())
        self._started()
        import onnx  # noqa: F401 (while Node.js starts)

        return Runtime(_PACKAGE, manifest["version"])

    def load(self, path: Path) -> Any:
        return self._in_words(self._started().load, str(path), self.optimization)

    def run(self, engine: Any, feed: Feed) -> Sequence[Array]:
        outputs: Sequence[Array] = self._in_words(engine, feed)
        return outputs

    def _started(self) -> _Node:
        return _node(os.fspath(self.folder or ""))

    def _in_words(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except RuntimeError as error:
            failure = refusal(error)
            failure.spoils_process = self._started().is_spoilt
            raise failure from error

    def _load_options(self, cell: Cell, feeds: Sequence[Feed]) -> dict[str, Any]:
        return {"folder": self.folder or "", "optimization": self.optimization}

    def _alternatives(self, fault: Fault, is_dynamic: bool) -> Iterator[Alternative]:
        return less_optimised(self.optimization, fault)


def _package(folder: Any) -> Path | None:
    """Where Node.js would find it."""
    starts = [Path(start).absolute() for start in (folder, ".") if start]
    places = [place / "node_modules" for start in starts for place in (start, *start.parents)]
    places += map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
    found = (place.absolute() / _PACKAGE for place in places)
    return next((package for package in found if (package / "package.json").is_file()), None)


class _Node:
    def __init__(self, folder: Any) -> None:
        if not (package := _package(folder)):
            raise RuntimeError(f"there is no node_modules with it: npm install {_PACKAGE}")
        self.is_spoilt = False
        self._ids, self._unused = itertools.count(), list[int]()
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        command = [shutil.which("node") or "node", "-e", _SERVER, str(package), str(os.getpid())]
        self._process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=self._scratch.name
        )

    def load(self, path: str, optimization: str) -> Callable[[Any], Any]:
        import onnx

        model, file = onnx.load(path, load_external_data=False), Path(path).absolute()
        weights = [(name, str(file.parent / name)) for name in set(_weight_files(model))]
        level = "disabled" if optimization == "none" else optimization
        unused, self._unused[:], own = self._unused[:], [], next(self._ids)
        self._ask("load", id=own, path=str(file), weights=weights, level=level, unused=unused)

        def run(feed: Any) -> Any:
            sent = [(name, self._write(at, feed[name])) for at, name in enumerate(feed)]
            return list(map(self._read, self._ask("run", id=own, feed=sent)))

        weakref.finalize(run, self._unused.append, own)
        return run

    def _write(self, index: int, array: Any) -> Any:
        if array.dtype.kind in "OU":
            return {"dims": array.shape, "texts": array.ravel().tolist()}
        Path(self._scratch.name, file := f"input{index}").write_bytes(array.tobytes())
        return {"type": array.dtype.name, "dims": array.shape, "file": file}

    def _read(self, tensor: Any) -> Any:
        import numpy as np

        if "texts" in tensor:
            return np.array(tensor["texts"], object).reshape(tensor["dims"])
        file = Path(self._scratch.name, tensor["file"])
        return np.fromfile(file, tensor["type"]).reshape(tensor["dims"])

    def _ask(self, method: str, **request: Any) -> Any:
        try:
            self._process.stdin.write(f"{json.dumps({'method': method, **request})}\n".encode())
            self._process.stdin.flush()
        except BrokenPipeError:
            pass  # how it ended says more
        for line in self._process.stdout:
            if line.startswith(b"@reply "):
                reply = json.loads(line.removeprefix(b"@reply "))
                self.is_spoilt |= reply.get("is_fatal", False)
                if "error" in reply:
                    raise RuntimeError(reply["error"])
                return reply.get("value")
            if line.strip():
                print(line.decode(errors="replace"), end="", file=sys.stderr)
        self.is_spoilt = True
        raise RuntimeError(f"Node.js ended with status {self._process.wait()}")


@cache
def _node(folder: str) -> _Node:
    """One for the process, since compiling the runtime takes longer than most graphs do."""
    return _Node(folder)


def _weight_files(message: Any) -> Iterator[str]:
    for member, value in message.ListFields():
        if member.name == "external_data":
            yield from (entry.value for entry in value if entry.key == "location")
        elif member.message_type:
            for inner in [value] if hasattr(value, "ListFields") else value:
                yield from _weight_files(inner)


def _load(
    path: str, feed: Any, enter: Callable[[str], None], *, folder: str, optimization: str
) -> Callable[[Any], Any]:
    node = _node(folder)
    enter("load")
    return node.load(path, optimization)
