"""Where the cases are listed, and what they share."""

import torch

from tests.helpers import TS

FAULTY, STARRED, HEALTHY = {}, {}, {}
T = torch.tensor
DYNAMO = {"exporter": "dynamo"}
BT = {0: "batch", 1: "time"}


def listed(table, words=""):
    def register(function):
        def arguments():
            model, args, *options = function()
            return {"model": model, "args": args, "exporter": TS, **dict(*options)}

        table[function.__name__] = arguments, words
        return function

    return register


def differs(eager, exported):
    """Stands for a fault of the exporter's."""
    return lambda *args: (exported if torch.onnx.is_in_onnx_export() else eager)(*args)


def ids(*shape):
    return torch.randint(3, 40, shape)


def ones(*shape):
    return torch.ones(shape, dtype=torch.int64)
