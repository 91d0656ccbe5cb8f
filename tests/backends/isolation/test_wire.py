"""What crosses to a worker names nothing that only one NumPy or one Python has."""

import io
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from pytest_onnxcompat.backends.isolation import wire


class WithoutNumpysNames(pickle.Unpickler):
    def find_class(self, module, name):
        assert module == wire.__name__
        return super().find_class(module, name)


def sent(value):
    wire.dump(value, file := io.BytesIO())
    return WithoutNumpysNames(io.BytesIO(file.getvalue())).load()


@pytest.mark.parametrize(
    "dtype",
    [
        bool,
        "i8",
        ">f4",
        "c8",
        "U3",
        object,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e5m2,
        ml_dtypes.int4,
    ],
)
def test_arrays_of_any_type_and_layout(dtype):
    whole = np.arange(6).reshape(2, 3).astype(dtype)
    for array in (whole, whole.T, whole[:, ::2], whole[0, ::-1], whole[:0], whole[1, 1, ...]):
        copy = sent(array)
        assert (copy.dtype, copy.shape, copy.tolist()) == (array.dtype, array.shape, array.tolist())
        assert copy.flags.writeable


def test_path():
    assert sent([Path("a/b.onnx")]) == [Path("a/b.onnx")]
