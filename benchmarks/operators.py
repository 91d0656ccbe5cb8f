"""Automatic probes on the samples with which torch tests its own operators (OpInfo)."""

import warnings
from collections import Counter

import torch

from pytest_onnxcompat.core.attribution import fault_of
from tests.harness import run_check


def operators(exporter):
    """For each operator, the float32 sample with the most elements among its first twelve."""
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.utils._pytree import tree_flatten, tree_unflatten

    for info in op_db:
        # Uninitialised memory and random numbers have no right answer.
        is_random = getattr(info.op, "__name__", "") == "<lambda>" and "wrapper_set_seed" in (
            info.op.__code__.co_names
        )
        if not info.supports_dtype(torch.float32, "cpu") or is_random or "empty" in info.name:
            continue
        if (info.name, exporter) == ("nn.functional.unfold", "torchscript"):
            continue  # the exporter dies of a division by zero
        torch.manual_seed(0)
        samples = zip(range(12), info.sample_inputs("cpu", torch.float32), strict=False)
        calls = [tree_flatten((s.input, s.args, s.kwargs)) for _, s in samples]
        if not calls:
            continue
        leaves, spec = max(calls, key=lambda c: sum(t.numel() for t in c[0] if torch.is_tensor(t)))

        def model(*tensors, leaves=leaves, spec=spec, info=info):
            rest = iter(tensors)
            filled = [next(rest) if torch.is_tensor(leaf) else leaf for leaf in leaves]
            first, args, kwargs = tree_unflatten(filled, spec)
            return info.op(first, *args, **kwargs)

        args = tuple(leaf.clone() for leaf in leaves if torch.is_tensor(leaf))
        if args:
            name = ".".join(filter(None, [info.name, info.variant_test_name]))
            yield name, {"model": model, "args": args, "exporter": exporter}


def survey(resources, title, checks):
    """Of the conversions that are right on their example, those that probes fail or star."""
    counts = Counter()
    for name, arguments in checks:
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                cell = run_check(resources, f"::{name}", "ort", **arguments)
        except Exception as error:
            if fault_of(error).party:
                raise
            continue  # eager torch rejects the sample as we call it
        finally:
            resources.exports.release(f"::{name}")
        if any(fault.probe in (None, "example") for fault in cell.faults):
            counts["wrong on the example"] += 1
            if cell.faults[0].about == "lost state":
                print(f"  {name}: not counted: {cell.message.splitlines()[0][:200]}", flush=True)
            continue
        word = "fail" if cell.faults else "pass*" if cell.unchecked else "pass"
        counts[word] += 1
        if word != "pass":
            probes = list(dict.fromkeys(fault.probe for fault in cell.faults))
            why = cell.faults[0].message.splitlines()[:2] if probes else cell.unchecked
            print(f"  {name}: {word} {probes or ''} {' '.join(why)[:240]}", flush=True)
    print(f"{title}: {dict(counts)}", flush=True)
