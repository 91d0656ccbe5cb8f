"""The `onnxcompat` command. A subcommand imports only what it needs, and most need no torch."""

from __future__ import annotations

import argparse
import contextlib
import io
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from ..core.exhaustion import exhaustion
from ..core.files import BadFile
from ..core.result import StageError
from ..core.settings import Settings
from ..core.termination import handle_sigterm
from ..core.text import describe_error, one_line
from ..releases.folders import CannotInstall


class BadInput(Exception):
    """Ends the command with one line and status 2."""


class _Terminated(KeyboardInterrupt):
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(arguments)
        options.arguments = sys.argv[1:] if arguments is None else arguments
        module, function = options.handler
        with contextlib.ExitStack() as cleanup:
            handle_sigterm(_terminate, cleanup)
            return int(getattr(import_module(module, __name__), function)(options))
    except (BadInput, BadFile, CannotInstall, StageError) as error:
        print(f"onnxcompat: {one_line(str(error))}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # as after `| head`
        sys.stdout = io.StringIO()
        return 141
    except KeyboardInterrupt as interruption:
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    except Exception as error:
        if not (shortage := exhaustion(error)):
            raise
        print(f"onnxcompat: {shortage} ({one_line(describe_error(error, 1))})", file=sys.stderr)
        return 2


def _terminate() -> NoReturn:
    raise _Terminated


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="onnxcompat", description="Check ONNX files, and work with reports.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, module: str, text: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=text, description=text)
        subparser.set_defaults(handler=(module, name))
        return subparser

    check = command("check", ".check", "check an ONNX file that has no torch model behind it")
    _add_check_options(check)
    replay = command("replay", ".replay", "check what pytest --onnx-record wrote, without torch")
    _add_replay_options(replay)
    inspect = command("inspect", ".inspect", "print an ONNX file's versions, interface and nodes")
    inspect.add_argument("model", type=Path)
    doctor = command("doctor", ".doctor", "show which backends work here, and what to do if not")
    doctor.add_argument("--backends", metavar="NAMES", help="only these, such as ort==1.17.3")
    _add_backends_from(doctor)
    bisect = command("bisect", ".bisect", "find the release that changed a command's result")
    for name in ("package", "old", "new"):
        bisect.add_argument(name, metavar=name.upper())
    bisect.add_argument("command", nargs="+", metavar="COMMAND",
        help="after --; status 0 is a pass, 1 a failure, and any other says nothing")  # fmt: skip
    _add_environments(bisect)
    merge = command("merge", ".reports", "join JSON reports of shards, machines or environments")
    merge.add_argument("reports", nargs="+", type=Path, metavar="REPORT")
    render = command("render", ".reports", "turn a JSON report into another format")
    render.add_argument("report", type=Path)
    for subparser in (merge, render):
        subparser.add_argument(
            "-o", "--output", action="append", default=[], type=Path, metavar="PATH",
            help="a .json, .md or .html file; may be repeated (default: print the matrix)",
        )  # fmt: skip
    diff = command("diff", ".reports", "list what changed, and exit with 1 on a regression")
    diff.add_argument("old", type=Path)
    diff.add_argument("new", type=Path)
    diff.add_argument("--max-slowdown", type=float, metavar="FACTOR",
        help="count a latency that grew beyond this, such as 1.5, as a regression")  # fmt: skip
    return parser


def _add_backends_from(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backends-from", action="append", default=[], type=Path, metavar="FILE",
        help="a Python file that defines pytest_onnx_backends; may be repeated")  # fmt: skip
    _add_environments(parser)


def _add_environments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--environments", type=lambda text: Path(text).absolute(), metavar="DIR",
        help="where other releases are installed (default: in the user's cache)")  # fmt: skip


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    defaults, add = Settings(), parser.add_argument
    add(
        "--backends",
        default="ort",
        metavar="NAMES",
        help="ort (default), trt, tvm, ort==1.17.3, all",
    )
    _add_backends_from(parser)
    add("--require", metavar="NAMES", help="select these, and fail unless each ran and compared")
    add("--benchmark", action="store_true", help="time each engine on the first inputs")
    add("--strict", action="store_true", help="fail a pass* cell, which left something unchecked")
    add("--timeout", type=float, default=defaults.timeout, metavar="SECONDS", help="for each stage")
    add("--diagnose", default="auto", metavar="auto|off|SECONDS", help="locate failures")
    add("--artifacts", type=Path, metavar="DIR", help=f"default: {defaults.artifacts}")
    add("--report", action="append", default=[], type=Path, metavar="PATH",
        help="write a .json, .md or .html report; may be repeated")  # fmt: skip


def _add_replay_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="or the folder of one row in it")
    _add_run_options(parser)
    add("--junitxml", "--junit-xml", type=Path, metavar="PATH", help="write a JUnit report")
    add("--baseline", type=Path, metavar="PATH", help="compare with this committed matrix")
    add("--baseline-update", action="store_true", help="rewrite the baseline from this run")
    add("--metric", action="append", default=[], metavar="FILE.py:FUNCTION",
        help="the function that a tolerance names as its metric; may be repeated")  # fmt: skip
    add("--cache", type=Path, metavar="DIR", help="keep compiled engines here")
    add("-k", action="append", default=[], metavar="TEXT",
        help="only the rows with this in their key; may be repeated")  # fmt: skip
    add("--shard", type=_shard, metavar="I/N", help="only the I-th of N parts, counted from 1")
    add("-n", "--workers", default="1", metavar="N|auto",
        help="tests at a time, spread over the GPUs; auto is one for each GPU")  # fmt: skip
    add("-v", "--verbose", action="store_true", help="show every row of a long matrix")


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"takes 1/3, 2/3 or the like, not {text!r}")
    return int(number), int(count)


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path)
    _add_run_options(parser)
    add("--shape", action="append", default=[], metavar="NAME=SIZES",
        help="for generated inputs: image=1,3,224,224, or a symbolic size, batch=4")  # fmt: skip
    add("--inputs", action="append", default=[], type=Path, metavar="PATH",
        help="an .npz file, or a test_data_set folder, or a folder of those")  # fmt: skip
    add("--outputs", action="append", default=[], type=Path, metavar="NPZ",
        help="what the inputs in the same position should give")  # fmt: skip
    add("--reference", metavar="ort|onnx|FILE",
        help="the runtime, or the graph in float32, to compare with where no outputs are given "
        "(default: onnxruntime, and for ort itself the ONNX reference)")  # fmt: skip
    for name in ("--rtol", "--atol", "--min-cosine", "--min-agreement", "--at-least"):
        add(name, type=float, help="as in the onnx_tolerance marker")
    add("--axis", type=int, help="hold each slice along this axis to --min-cosine")
    add("--metric", metavar="FILE.py:FUNCTION", help="a function of (actual, expected)")
    add("--seed", type=int, default=0, help="varies the generated inputs")
