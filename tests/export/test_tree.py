import collections
import dataclasses

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_onnxcompat.model.arguments.arrays import output_arrays, restructure
from pytest_onnxcompat.model.arguments.containers import leaves, map_leaves

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Box:
    a: object
    a_0: object


def trees(leaf):
    keys = st.sampled_from(["a", "b", "a_0", "a_b", "output", "", 0])
    return st.recursive(
        leaf,
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(keys, inner, max_size=3),
            st.dictionaries(keys, inner, max_size=3).map(collections.UserDict),
            st.builds(Pair, inner, inner),
            st.builds(Box, inner, inner),
        ),
        max_leaves=12,
    )


@settings(derandomize=True, deadline=None, database=None)
@given(trees(st.integers(-99, 99) | st.none() | st.just("text")))
def test_flattening_loses_nothing_and_changes_nothing(tree):
    before = repr(tree)
    numbers = [leaf for _, leaf in leaves(tree) if isinstance(leaf, int)]
    tensors = map_leaves(lambda _, x: torch.tensor(x) if isinstance(x, int) else x, tree)
    arrays = output_arrays(tensors)
    assert [int(array) for array in arrays.values()] == numbers
    assert repr(restructure(arrays, tensors)) == repr(tensors)
    assert repr(map_leaves(lambda _, x: int(x) if torch.is_tensor(x) else x, tensors)) == before
    assert repr(tree) == before


def test_names():
    x = torch.ones(2)
    assert list(output_arrays(x)) == ["output"]
    assert list(output_arrays((x, None, [x]))) == ["output_0", "output_2_0"]
    assert list(output_arrays({"a": Pair(x, [x]), "b": x.max(0)})) == [
        "a_a",
        "a_b_0",
        "b_values",
        "b_indices",
    ]
    assert list(output_arrays(Box([x], x))) == ["a_0", "a_0_"]
