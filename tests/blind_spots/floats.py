"""Faults that floats beyond the example's range show."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.blind_spots.tables import DYNAMO, FAULTY, differs, listed
from tests.helpers import module


@listed(FAULTY, "larger values")
def upper_bound_lost():
    activation = differs(F.relu6, F.relu)
    return module(lambda s, x: activation(s.conv(x)), conv=nn.Conv2d(3, 4, 3)), torch.rand(
        1, 3, 6, 6
    )


@listed(FAULTY, "crosses 10000")
def distant_clamp_lost():
    return lambda x: differs(lambda x: x.clamp(max=1e4), lambda x: x + 0)(x * 2), torch.rand(9)


@listed(FAULTY, "on ")
def log_sigmoid_underflows():
    return lambda x: F.logsigmoid(x), torch.randn(40)


@listed(FAULTY, "zeros")
def epsilon_lost():
    return lambda x: x / differs(lambda n: n + 1e-8, lambda n: n)(x.norm()), torch.randn(8)


@listed(FAULTY, "on ")
def truncation_for_floor():
    return lambda x: differs(torch.floor, lambda x: x.long().float())(x * 9), torch.rand(8)


@listed(FAULTY, "on ")
def state_of_zeros_hides_a_sign():
    step = differs(lambda x, h: x + h, lambda x, h: x - h)
    return lambda x, h: step(x, h).tanh(), (torch.randn(2, 4), torch.zeros(2, 4))


@listed(FAULTY, "larger values")
def limit_on_a_complex_magnitude_lost():
    magnitude = differs(lambda z: z.abs().clamp(max=20), lambda z: z.abs())
    return magnitude, torch.randn(2, 5, dtype=torch.complex64), {"exporter": "dynamo"}


@listed(FAULTY, "crosses 200")
def threshold_in_a_comparison():
    return differs(lambda x: torch.where(x > 200, 200, x), lambda x: x + 0), torch.rand(3, 5)


@listed(FAULTY, "crosses 500")
def limit_held_in_a_tensor():
    top = torch.tensor(500.0)
    return differs(lambda x: torch.minimum(top, x), lambda x: x + 0), torch.rand(3, 5)


@listed(FAULTY, "near overflow")
def softmax_that_overflows():
    return differs(lambda x: x.softmax(0), lambda x: x.exp() / x.exp().sum(0)), torch.rand(3, 5)


@listed(FAULTY, "past a limit")
def boxes_not_clipped_to_a_given_size():
    clipped = differs(torch.minimum, lambda boxes, size: boxes + 0 * size)
    return lambda boxes, size: clipped(boxes, size), (torch.rand(5, 2), torch.tensor([640.0, 480]))


@listed(FAULTY, "on an edge")
def halves_rounded_up():
    rounded = differs(torch.round, lambda x: (x + 0.5).floor())
    return lambda x: rounded(x * 10) / 10, torch.rand(3, 5), DYNAMO


@listed(FAULTY, "on an edge")
def halves_rounded_away_from_zero_in_a_quantiser():
    rounded = differs(torch.round, lambda x: x.sign() * (x.abs() + 0.5).floor())
    return lambda x: rounded(x * 128).clamp(-128, 127), torch.randn(12) / 4


@listed(FAULTY, "gets 0.3,")
def threshold_made_strict():
    return differs(lambda x: x * (x >= 0.3), lambda x: x * (x > 0.3)), torch.rand(3, 5), DYNAMO


@listed(FAULTY, "on an edge")
def bucket_on_the_wrong_side():
    edges = torch.tensor([0.2, 0.45, 0.7])
    right = differs(lambda: True, lambda: False)
    return lambda x: torch.bucketize(x, edges, right=right()), torch.rand(9)


@listed(FAULTY, "on ")
def sum_of_exponentials_overflows():
    return torch.logaddexp, (torch.randn(3, 4) * 3, torch.randn(3, 4) * 3), DYNAMO


@listed(FAULTY, "float16 overflow")
def white_image_overflows_float16():
    options = {"ranges": {"x": (0, 255)}, "transform": "fp16", **DYNAMO}
    return lambda x: x.sum((1, 2)) / 300, torch.rand(2, 15, 20), options
