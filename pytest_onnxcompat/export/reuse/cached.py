"""Reusing the export of an earlier run.

Every run captures the model with torch.export, so any change to its code, weights or settings shows
in the captured program. Only the translation to ONNX is cached. Its key is that program, the
options and the toolchain. A translation that fails is remembered under the same key.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnx
import torch
from torch.export import ExportedProgram

from ...cache.disk import EngineCache, engine_key
from ...core.recording import Guard
from ...core.result import Fault, StageError
from ...core.text import describe_error, some_of
from ...graph.model import nested
from ..guards import Limits
from . import NotReusable
from .capture import capture
from .module_snapshot import is_library
from .patches import check_not_customised, noting_calls, tolerated_patches
from .program_digest import program_digest, stack_traces
from .self_check import check_installation
from .toolchain import toolchain

# Any other option brings in the user's code, or asks for more than the graph, and prevents reuse.
_PLAIN_OPTIONS = (
    "input_names",
    "output_names",
    "opset_version",
    "optimize",
    "external_data",
    "export_params",
    "keep_initializers_as_inputs",
    "do_constant_folding",
    "dynamo",
)
_CAPTURED_OPTIONS = ("kwargs", "dynamic_shapes")
_FACTS = "facts-3.json"  # part of the key, so give it a new name when its layout changes
_PASSING = (OSError, MemoryError, ImportError, RecursionError)  # the next run may not have these
_STACK_TRACE = "pkg.torch.onnx.stack_trace"


class Translated(NamedTuple):
    """What an export found out, beyond the graph that it wrote."""

    renamed: Sequence[str] = ()
    limits: Limits = Limits()
    is_reused: bool = False
    why_not_reusable: str | None = None


_Translate = Callable[[ExportedProgram, tuple[Any, ...], Path], Translated]


def export_with_cache(
    cache: EngineCache,
    model: torch.nn.Module,
    args: tuple[Any, ...],
    options: Mapping[str, Any],
    axes: object,
    path: Path,
    translate: _Translate,
) -> Translated:
    """`axes` are the dynamic axes as they were declared, in plain containers.

    Raises `NotReusable` if it has written nothing, and the model is still to be exported.
    """
    others = options.keys() - {*_PLAIN_OPTIONS, *_CAPTURED_OPTIONS, "verbose"}
    if others or options["verbose"] is not False:
        raise NotReusable(f"export_options has {some_of(sorted(others) or ['verbose'])}")
    with _unless_torch_has_changed():
        check_not_customised()
        check_installation(cache)
        program = capture(model, args, options)
    try:
        with _unless_torch_has_changed():
            check_not_customised()  # again, as the model may have patched something while it ran
            plain = {name: options[name] for name in _PLAIN_OPTIONS if name in options}
            patches, digest = tolerated_patches(), program_digest(program, plain, axes)
            key = engine_key(digest, _FACTS, path.name, toolchain(), sorted(patches))
    except NotReusable as reason:
        return translate(program, (), path)._replace(why_not_reusable=str(reason))
    # A failure's text names the user's line, as a path from the working folder.
    failure = engine_key(key, "failure", stack_traces(program), Path.cwd())
    with contextlib.suppress(msgspec.DecodeError):
        raise StageError(*msgspec.json.decode(cache.get(failure) or b"", type=list[Fault]))
    with noting_calls(patches) as reached:
        try:
            return _reuse_or_translate(cache, key, program, path, translate, reached)
        except StageError as error:
            if not reached and _is_lasting(error):
                cache.put(failure, json.dumps(msgspec.to_builtins(error.faults)).encode())
            raise


def _is_lasting(error: StageError) -> bool:
    """Whether the exporter has refused the program, and nothing outside the key was the reason."""
    links: list[BaseException] = [error]
    while cause := links[-1].__cause__ or links[-1].__context__:
        links.append(cause)
    del links[0]
    # A frame of other code may be a signal's handler, or a patch that we do not know of.
    raisers = [frame for link in links for frame in traceback.extract_tb(link.__traceback__)[-1:]]
    return (
        any(isinstance(link, torch.onnx.OnnxExporterError) for link in links[:1])
        and all(fault.is_about_model for fault in error.faults)
        and not any(isinstance(link, _PASSING) or not isinstance(link, Exception) for link in links)
        and all(is_library(frame.filename) for frame in raisers)
    )


@contextlib.contextmanager
def _unless_torch_has_changed() -> Iterator[None]:
    """Reuse needs some of torch's private names. Without one of them, a check must still work."""
    try:
        yield
    except NotReusable:
        raise
    except Exception as error:
        raise NotReusable(
            f"this pytest-onnxcompat cannot read the exporter of torch {torch.__version__} "
            f"({describe_error(error, lines=1)})"
        ) from error


def _reuse_or_translate(
    cache: EngineCache,
    key: str,
    program: ExportedProgram,
    path: Path,
    translate: _Translate,
    obstacles: Sequence[str],  # to keeping the result, which `translate` may add to
) -> Translated:
    traces = stack_traces(program)
    # An empty folder, since we cannot know in advance which files the exporter writes.
    with tempfile.TemporaryDirectory(dir=path.parent) as name:
        folder = Path(name)
        found = _reused(folder / path.name, traces) if cache.get_folder(key, folder) else None
        if found is None:
            for file in folder.iterdir():
                file.unlink()
            found = translate(program, (), folder / path.name)
            facts = [found.renamed, *astuple(found.limits), traces]
            (folder / _FACTS).write_text(json.dumps(facts))
            if obstacles:
                found = Translated(found.renamed, found.limits, why_not_reusable=obstacles[0])
            else:
                cache.put_folder(key, folder)
        (folder / _FACTS).unlink()
        for file in folder.iterdir():
            file.replace(path.with_name(file.name))
    return found


def _reused(path: Path, traces: Sequence[str]) -> Translated | None:
    renamed, narrowed, guards, stars, earlier = json.loads(path.with_name(_FACTS).read_text())
    if earlier != traces and not _move_lines(path, earlier, traces):
        return None
    most = tuple(((name, index), size) for (name, index), size in narrowed)
    limits = Limits(most, tuple(Guard(*guard) for guard in guards), tuple(stars))
    return Translated(renamed, limits, is_reused=True)


def _move_lines(path: Path, earlier: Sequence[str], traces: Sequence[str]) -> bool:
    """Update the nodes' stack traces after code has moved. False if the mapping is ambiguous."""
    moves = {("", ""), *zip(earlier, traces, strict=True)}
    moved = dict(moves)
    if len(moved) < len(moves):
        return False
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for node in nested(model, onnx.NodeProto):
        for entry in node.metadata_props:
            if entry.key == _STACK_TRACE:
                if entry.value not in moved:
                    return False
                entry.value = moved[entry.value]
    path.write_bytes(model.SerializeToString())
    return True
