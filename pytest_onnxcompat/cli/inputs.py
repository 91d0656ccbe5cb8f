"""Inputs for a file that is checked, and maybe its outputs, as the command is given them."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from ..core.recording import Array, Arrays, Case, Graph
from ..core.result import TensorInfo
from ..core.text import natural_order, quoted, unknown_name
from ..graph.validate import fits, misfit
from . import BadInput


def from_files(graph: Graph, inputs: Sequence[Path], outputs: Sequence[Path]) -> list[Case]:
    if outputs and len(outputs) != len(inputs):
        raise BadInput("give one --outputs for each --inputs")
    cases = []
    for index, path in enumerate(inputs):
        if not path.is_dir():
            expected = _npz(outputs[index], graph.outputs) if outputs else {}
            case = Case(path.name, _npz(path, graph.inputs), expected)
            cases.append(fitting(graph, case, path))
        elif outputs:
            raise BadInput(f"--outputs goes with an .npz file; {path} holds its own output_N.pb")
        else:
            folders = _in_order(path, "test_data_set*") or [path]
            cases += [fitting(graph, _data_set(graph, folder), folder) for folder in folders]
    names = [case.name for case in cases]
    return [
        case if names.count(case.name) == 1 else replace(case, name=f"{case.name} #{number}")
        for number, case in enumerate(cases, 1)
    ]


def _npz(path: Path, wanted: Sequence[TensorInfo]) -> Arrays:
    try:
        loaded = np.load(path, allow_pickle=False)
        arrays = [("", loaded)] if isinstance(loaded, np.ndarray) else list(loaded.items())
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise BadInput(f"{path} is not an .npz file of plain arrays, or is damaged") from None
    if not all(isinstance(array, np.ndarray) for _, array in arrays):
        raise BadInput(f"{path} is an archive of other things than arrays")
    # np.savez calls arrays that were passed without a name arr_0, arr_1 and so on.
    is_unnamed = [name for name, _ in arrays] == [f"arr_{index}" for index in range(len(arrays))]
    if is_unnamed and not any(info.name == "arr_0" for info in wanted):
        arrays = [("", array) for _, array in arrays]
    arrays = [(n, a.view("bfloat16") if a.dtype == "V2" else a) for n, a in arrays]
    return _by_graph_name(arrays, wanted, path)


def _data_set(graph: Graph, folder: Path) -> Case:
    def read(kind: str) -> list[tuple[str, Array]]:
        found = []
        for file in _in_order(folder, f"{kind}_*.pb"):
            try:
                tensor = onnx.load_tensor(file)
                found.append((tensor.name, onnx.numpy_helper.to_array(tensor, str(folder))))
            except (DecodeError, OSError, TypeError, ValueError, KeyError):
                raise BadInput(f"{file} is not an ONNX tensor, or is damaged") from None
        return found

    def named(arrays: list[tuple[str, Array]], wanted: Sequence[TensorInfo]) -> Arrays:
        # ONNX's layout matches tensors by position, and their names are often stale or empty.
        names = {info.name for info in wanted}
        given = {name for name, _ in arrays}
        is_named = given <= names and len(given) == len(arrays)
        return _by_graph_name(arrays if is_named else [("", a) for _, a in arrays], wanted, folder)

    outputs = read("output")
    feed = named(read("input"), graph.inputs)
    return Case(folder.resolve().name, feed, named(outputs, graph.outputs) if outputs else {})


def _in_order(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: natural_order(path.name))


def _by_graph_name(
    arrays: Sequence[tuple[str, Array]], wanted: Sequence[TensorInfo], path: Path
) -> Arrays:
    names, given = [info.name for info in wanted], [name for name, _ in arrays]
    if sorted(given) != sorted(names) and (any(given) or len(given) != len(names)):
        found = quoted(given) if any(given) else f"{len(given)} unnamed arrays"
        raise BadInput(f"{path} holds {found}, but the graph has {quoted(names)}")
    by_name = dict(zip(given if any(given) else names, (array for _, array in arrays), strict=True))
    return {n: np.asarray(by_name[n], by_name[n].dtype.newbyteorder("="), order="C") for n in names}


def fitting(graph: Graph, case: Case, origin: Path | str) -> Case:
    """Return the case if the graph accepts its inputs. `origin` says where they came from."""
    if problem := misfit(graph, case.inputs):
        raise BadInput(f"{origin}: {problem}")
    sizes: dict[object, int] = {}
    for info in graph.inputs:
        for symbol, size in zip(info.shape or (), case.inputs[info.name].shape, strict=False):
            is_named = isinstance(symbol, str) and symbol.isidentifier()
            if is_named and sizes.setdefault(symbol, size) != size:
                raise BadInput(f"{origin}: the size '{symbol}' is both {sizes[symbol]} and {size}")
    return case


def read_shapes(graph: Graph, texts: Sequence[str]) -> dict[str, list[int]]:
    names = [info.name for info in graph.inputs]
    symbols = [size for info in graph.inputs for size in info.shape or () if isinstance(size, str)]
    shapes = {}
    for text in texts:
        found = re.fullmatch(r"(?:(.+)[=:])?\[?((?:[0-9]+(?: ?[,x] ?[0-9]+)*)?)\]?", text.strip())
        if not found or not (found[1] or (len(names) == 1 and found[2])):
            raise BadInput(f"--shape takes NAME=SIZES, such as image=1,3,224,224, not {text!r}")
        name, sizes = found[1] or names[0], list(map(int, re.findall("[0-9]+", found[2])))
        if name not in names + symbols:
            raise BadInput(
                f"--shape: {unknown_name('input', name, dict.fromkeys(names + symbols))}"
            )
        if name not in names and len(sizes) != 1:
            raise BadInput(f"--shape: '{name}' is a symbolic size, and takes one number")
        info = graph.input(name)
        if info and not fits(replace(info, dtype=None), np.broadcast_to(0, sizes)):
            given = TensorInfo(name, info.dtype, tuple(sizes))
            raise BadInput(
                f"--shape: the graph's input '{name}' is {info}, and cannot take {given}"
            )
        shapes[name] = sizes
    return shapes


def read_limits(option: str, texts: Sequence[str]) -> dict[str, int]:
    limits = {}
    for text in texts:
        if not (found := re.fullmatch(r"(.+)=([0-9]+)", text)):
            raise BadInput(
                f"{option} takes NAME=SIZE, such as batch=32 or image:2=640, not {text!r}"
            )
        limits[found[1]] = int(found[2])
    return limits
