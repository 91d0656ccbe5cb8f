"""Pasting the remedy that a failure prints, as its reader would, and checking again."""

import contextlib
import dataclasses
import re
import runpy
from pathlib import Path

import torch

from pytest_onnxcompat.report.account import account
from tests.harness import open_resources, run_check


def printed_remedy(cell):
    """The lines to paste, from the text of the failure."""
    block = re.search(
        r"^  remedy: .*\n((?: {13}.*\n?)+)", account(cell) if cell.faults else "", re.MULTILINE
    )
    lines = [line.strip() for line in block[1].splitlines()] if block else []
    return [line for line in lines if not line.startswith("price:")]


def paste(cell, resources, **arguments):
    """The cell of the same check with its remedy. Statements do change `arguments["model"]`."""
    names = {"torch": torch, "model": arguments["model"]}
    backend, checking = resources.pool.workers[cell.backend].backend, run_check
    for line in printed_remedy(cell):
        if script := re.search(r"# from (\S+)", line):
            assert "onnxcompat" not in Path(script[1]).read_text()
            names |= runpy.run_path(script[1])
        if options := re.match(r"@pytest.mark.onnx_options\(\S+ (.*)\)", line):
            backend = dataclasses.replace(backend, **eval(f"dict({options[1]})"))
        elif line.startswith("@"):
            checking = eval(line[1:], names)(checking)
        elif re.match(r"\w+=", line):
            arguments |= eval(f"dict({line}\n)", names)
        elif cast := re.match(r"# and \.(\w+)\(\)", line):
            for key in {"args", "kwargs", "probes"} & arguments.keys():
                arguments[key] = torch.utils._pytree.tree_map_only(
                    torch.Tensor,
                    lambda x, cast=cast: getattr(x, cast[1])() if x.is_floating_point() else x,
                    arguments[key],
                )
        else:
            exec(line, names)
    with contextlib.ExitStack() as stack:
        settings = resources.settings
        if backend is resources.pool.workers[cell.backend].backend:
            stack.callback(setattr, resources, "settings", settings)
            resources.settings = settings._replace(diagnose_seconds=0)
        else:
            variant = open_resources({cell.backend: backend}, diagnose_seconds=0)
            resources = stack.enter_context(variant)
        stack.callback(resources.exports.release, cell.model)
        resources.exports.release(cell.model)  # so that nothing of the trials is reused
        return checking(resources, cell.model, cell.backend, **arguments)
