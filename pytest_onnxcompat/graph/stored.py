"""Arrays in ONNX's own test layout, read from disk each time that they are asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

from ..core.files import BadFile
from ..core.recording import Array, Arrays, Case


@dataclass(frozen=True, eq=False)
class StoredArrays(Mapping[str, Array]):
    files: Mapping[str, Path]

    @staticmethod
    def write(folder: Path, kind: str, arrays: Arrays, labels: Mapping[str, str]) -> StoredArrays:
        """The kind "input" makes input_0.pb, input_1.pb and so on.

        `labels` gives the graph's name for an array, to store in its file. These come first.
        """
        names = dict.fromkeys([*(name for name in labels if name in arrays), *arrays])
        files = {name: folder / f"{kind}_{number}.pb" for number, name in enumerate(names)}
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            array = array.astype(object) if array.dtype.kind == "U" else array
            tensor = onnx.numpy_helper.from_array(array, labels.get(name, name))
            files[name].write_bytes(tensor.SerializeToString())
        return StoredArrays({name: files[name] for name in arrays})

    def __getitem__(self, name: str) -> Array:
        file = self.files[name]
        try:
            tensor = onnx.TensorProto.FromString(file.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("it points to another file")
            return onnx.numpy_helper.to_array(tensor).copy()
        except (DecodeError, OSError, TypeError, ValueError, KeyError) as error:
            raise BadFile(f"{file} is no whole ONNX tensor: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def spooled(case: Case, folder: Path) -> Case:
    """The same case, with its arrays on disk."""

    def stored(kind: str, arrays: Arrays) -> Arrays:
        return StoredArrays.write(folder, kind, arrays, {})

    processed = None if case.postprocessed is None else stored("postprocessed", case.postprocessed)
    inputs, outputs = stored("input", case.inputs), stored("output", case.outputs)
    return replace(case, inputs=inputs, outputs=outputs, postprocessed=processed)
