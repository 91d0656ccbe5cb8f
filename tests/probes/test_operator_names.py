"""Watchers know torch's operators by name. One that torch has renamed would go unseen."""

import ast
from functools import cache
from importlib import import_module
from inspect import signature
from pathlib import Path

import pytest
import torch

import pytest_onnxcompat
from pytest_onnxcompat.export.reuse import cached, program_digest

PACKAGE = Path(pytest_onnxcompat.__file__).parent
# These see the functions that Python calls. All other watchers see operators.
OF_FUNCTIONS = {"probes.observe.python_reads"}
# They belong to no operator of aten's, and are tested by themselves below.
NOT_ATEN = {"cond", "while_loop", "nms"}
NOISE = {"name", "noise", "given"}  # the parameters of the function that pins it
# Python calls these, and no operator runs.
READS = {"tolist", "numpy", "__array__"}


def names_tested_in(source, namespace):
    """Each string that a watcher holds `name` against, in a table or in place, and in which way.

    Whatever looks at an operator takes its `name` and its `args`, so no table has to be listed.
    """
    for function in ast.walk(ast.parse(source)):
        parameters = function.args.args if isinstance(function, ast.FunctionDef) else ()
        taken = {parameter.arg for parameter in parameters}
        if taken & {"args", "kwargs", "func", "call"} or taken in ({"name"}, NOISE):
            for way, node in filter(None, map(held_against_name, ast.walk(function))):
                try:
                    value = eval(ast.unparse(node), dict(namespace))
                except NameError:  # a local variable, such as the names of the inputs
                    continue
                yield from ((way, name) for name in ([value] if isinstance(value, str) else value))


def held_against_name(node):
    match node:
        case ast.Compare(left=ast.Name("name"), comparators=[other]):
            return "__eq__", other
        case ast.Call(ast.Attribute(ast.Name("name"), "startswith" | "endswith" as way), [other]):
            return way, other
        case ast.Call(ast.Attribute(table, "get"), [key, *_]) if ast.unparse(key)[:4] == "name":
            return "__eq__", table


@cache
def names_by_module():
    found = {}
    for file in (
        *PACKAGE.glob("model/eager/*.py"),
        PACKAGE / "model/ties.py",
        *PACKAGE.glob("probes/*/*.py"),
    ):
        name = ".".join(file.relative_to(PACKAGE).with_suffix("").parts)
        module = import_module(f"pytest_onnxcompat.{name}")
        found[name] = set(names_tested_in(file.read_text(), vars(module)))
    return found


@cache
def operators():
    """Most watchers get a name without its underscores, such as "add" for `add_`."""
    names = (name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())
    own = {name.removeprefix("aten::") for name in names if name.startswith("aten::")}
    return own | {name.strip("_") for name in own}


def functions():
    return {*dir(torch), *dir(torch.Tensor), *dir(torch.nn.functional), *dir(property)}


def lacking(tested, known):
    return {name for way, name in tested if not any(getattr(k, way)(name) for k in known)}


def test_torch_has_every_operator_and_function_that_a_watcher_looks_for():
    missing = {
        (module, name)
        for module, tested in names_by_module().items()
        for name in lacking(tested, functions() if module in OF_FUNCTIONS else operators())
    }
    assert {(module, name) for module, name in missing if name not in NOT_ATEN | READS} == set()


def test_no_table_of_a_watcher_is_overlooked():
    """Any collection of strings with the name of an operator in it must have been found."""
    found = {name for tested in names_by_module().values() for _, name in tested}
    assert len(found) > 150
    for module in names_by_module():
        for label, table in vars(import_module(f"pytest_onnxcompat.{module}")).items():
            is_table = isinstance(table, tuple | list | set | frozenset | dict) and label.isupper()
            if is_table and len(operators().intersection(table)) > len(table) / 2:
                assert set(table) <= found, f"{module}.{label}"


def test_name_that_torch_lacks_is_found():
    source = """def watch(name, args):
        return name in TABLE or name == "gone_too" or name.startswith(("add", "gone_"))"""
    tested = names_tested_in(source, {"TABLE": {"softmax", "gone"}})
    assert lacking(tested, operators()) == {"gone", "gone_too", "gone_"}


def test_torch_has_what_the_other_tables_name():
    import_module("torch._higher_order_ops.wrap")  # torch makes these operators only on demand
    for name in ("cond", "while_loop", *program_digest._WITH_SUBGRAPHS):
        assert getattr(torch.ops.higher_order, name).name() == name
    assert READS.issubset(functions())
    options = {*cached._PLAIN_OPTIONS, *cached._CAPTURED_OPTIONS}
    assert options <= signature(torch.onnx.export).parameters.keys()


def test_torchvision_has_the_operator_whose_ties_are_broken():
    pytest.importorskip("torchvision")
    assert torch.ops.torchvision.nms.default.__name__ == "nms.default"
