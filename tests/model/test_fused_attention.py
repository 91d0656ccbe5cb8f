"""A piece is tried at smaller sizes, which torch's fused attention does not check."""

import pytest
import torch

from pytest_onnxcompat.model.eager.replay import Call, Undefined, run_call


def attend(*shapes):
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    call = Call("scaled_dot_product_flash_attention_for_cpu", operator, (), {})
    return run_call(0, call, tuple(map(torch.ones, shapes)), {})[0]


@pytest.mark.parametrize(
    ("key", "value"),
    [((2, 6, 2, 8), (2, 2, 6, 8)), ((2, 6, 6, 8), (2, 6, 6, 8)), ((1, 2, 6, 8), (1, 2, 6, 8))],
    ids=["keys transposed", "more heads", "fewer rows"],
)
def test_operands_that_do_not_fit_are_refused_before_they_end_the_process(key, value):
    with pytest.raises(Undefined):
        attend((2, 2, 6, 8), key, value)


def test_keys_may_have_another_length():
    assert attend((2, 2, 6, 8), (2, 2, 3, 8), (2, 2, 3, 8)).shape == (2, 2, 6, 8)
