"""What no input can show, or none that is known to be legal."""

import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from tests.blind_spots.integers import rotary
from tests.blind_spots.tables import STARRED, T, differs, listed
from tests.helpers import module


class Residual(nn.Module):
    def __init__(self, gain, is_wrong=True):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.gain = nn.Parameter(torch.full((8,), gain))
        self.activation = differs(F.gelu, F.relu) if is_wrong else F.gelu

    def forward(self, x):
        return x + self.gain * self.inner(self.activation(x))


@listed(STARRED, "module '1.inner' could be wrong unseen")
def behind_a_layer_scale():
    return nn.Sequential(nn.Linear(8, 8), Residual(1e-6)), torch.randn(4, 8)


@listed(STARRED, "module 'down', 'up' could be wrong unseen")
def behind_a_zeroed_adapter():
    def forward(self, x):
        return self.base(x) + self.up(self.down(x) * differs(lambda: 2, lambda: 1)())

    layers = {"base": nn.Linear(8, 8), "down": nn.Linear(8, 2), "up": nn.Linear(2, 8, bias=False)}
    nn.init.zeros_(layers["up"].weight)
    return module(forward, **layers), torch.randn(4, 8)


@listed(STARRED, "batch norm 'norm' could be lost unseen")
def behind_a_new_batch_norm():
    def forward(self, x):
        return differs(self.norm, lambda x: x)(self.linear(x))

    return module(forward, linear=nn.Linear(8, 4), norm=nn.BatchNorm1d(4)), torch.randn(4, 8)


@listed(STARRED, "went only one way")
def branch_that_no_input_takes():
    return lambda x: x * 2 if x.isnan().any() else x * 3, torch.randn(4)


@listed(STARRED, "not with n at 100000, its declared maximum: that is too much work")
def maximum_out_of_reach():
    shapes = ({0: Dim("n", max=100_000)},)
    return lambda x: (x @ x.T).softmax(-1) @ x, torch.randn(5, 4), {"dynamic_shapes": shapes}


@listed(STARRED, "output 'output' is empty")
def selection_that_is_always_empty():
    return lambda x: x[x.sigmoid() > 2], torch.randn(5)


@listed(STARRED, "the graph was repaired")
def output_named_like_an_inner_value():
    model = module(lambda self, x: {"mean": x.mean(1) * x.mean(0).sum() + 1})
    return model, torch.randn(3, 3), {"exporter": "dynamo"}


@listed(STARRED, "parameter 'down', 'up' could be wrong unseen")
def behind_an_adapter_of_bare_parameters():
    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up * differs(lambda: 2, lambda: 1)()

    down, up = nn.Parameter(torch.randn(8, 2)), nn.Parameter(torch.zeros(2, 8))
    return module(forward, base=nn.Linear(8, 8), down=down, up=up), torch.randn(4, 8)


def _joined_by(join, **parts):
    def forward(self, x):
        return join(self, x, self.inner(differs(F.gelu, F.relu)(x)))

    return module(forward, inner=nn.Linear(8, 8), **parts), torch.randn(4, 8)


@listed(STARRED, "module 'inner' could be wrong unseen")
def behind_a_fused_layer_scale():
    gain = nn.Parameter(torch.full((8,), 1e-6))
    return _joined_by(lambda self, x, y: x.addcmul(self.gain, y), gain=gain)


@listed(STARRED, "module 'inner' could be wrong unseen")
def behind_a_closed_gate():
    return _joined_by(lambda self, x, y: x.lerp(y, self.gate), gate=nn.Parameter(torch.zeros(8)))


@listed(STARRED, "module 'inner' could be wrong unseen")
def behind_a_zeroed_gain_with_a_bias():
    norm = nn.LayerNorm(8)
    nn.init.zeros_(norm.weight)
    nn.init.normal_(norm.bias)
    return _joined_by(lambda self, x, y: x + self.norm(y), norm=norm)


@listed(STARRED, "parameter 'gain' could be wrong unseen")
def behind_a_scale_on_a_block_without_modules():
    activation, gain = differs(F.gelu, F.relu), nn.Parameter(torch.full((8,), 1e-6))
    return module(lambda s, x: x + s.gain * activation(x), gain=gain), torch.randn(4, 8)


@listed(STARRED, "on negative values in 'cells'")
def signed_shift_as_a_division():
    # As torchscript writes it in torch 2.13. In 2.16 that is mended.
    shifted = differs(lambda x: x >> 2, lambda x: x.div(4, rounding_mode="trunc"))
    return lambda cells: shifted(cells), torch.randint(64, (20, 3))


@listed(STARRED, "on repeated values in 'slots'")
def counts_that_do_not_add_up():
    def counted(slots):
        zeros = torch.zeros(30)
        return differs(zeros.scatter_add, zeros.scatter)(0, slots, torch.ones(4))

    return counted, T([7, 1, 20, 4]), {"ranges": {"slots": (0, 29)}}


@listed(STARRED, "on unsorted values in 'x'")
def last_value_for_the_largest():
    largest = differs(lambda x: x.amax(1), lambda x: x[:, -1])
    return lambda x: largest(x), torch.arange(8.0).view(2, 4)


@listed(STARRED, "on far larger values in 'at'")
def undeclared_positions_in_float16():
    return *rotary(), {"transform": "fp16"}


@listed(STARRED, "on holes in 'mask'")
def mask_taken_for_a_span():
    def span(mask):
        return mask.cumsum(1).sign() * mask.flip(1).cumsum(1).flip(1).sign()

    kept = differs(lambda mask: mask, span)
    return lambda x, mask: x * kept(mask), (torch.randn(2, 6), torch.ones(2, 6, dtype=torch.int64))


@listed(STARRED, "its declared maximum: the model takes such input, but")
def maximum_at_which_rounding_decides():
    shapes = ({1: Dim("time", max=512)},)
    return lambda x: (x.cumsum(1) * 50).sin(), torch.rand(2, 4), {"dynamic_shapes": shapes}
