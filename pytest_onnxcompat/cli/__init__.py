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

from ..backends import BACKENDS_HELP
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
    replay = command("replay", ".replay", "check the models that pytest --onnx-record saved")
    _add_replay_options(replay)
    inspect = command("inspect", ".inspect", "print an ONNX file's opset, inputs, outputs, nodes")
    inspect.add_argument("model", type=Path)
    doctor = command("doctor", ".doctor", "show which backends work here, and what to do if not")
    doctor.add_argument("--backends", metavar="NAMES", help="only these, as in trt,ort==1.17.3")
    _add_backends_from(doctor)
    bisect = command("bisect", ".bisect", "find the release that changed a command's result")
    bisect.add_argument("package", metavar="PACKAGE", help="as pip names it, such as onnxruntime")
    for name in ("old", "new"):
        bisect.add_argument(name, metavar=name.upper(), help=f"the {name}est version to try")
    bisect.add_argument("command", nargs="+", metavar="COMMAND",
        help="what to run, after --; status 0 is a pass, 1 a failure, others a skip")  # fmt: skip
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
    diff = command("diff", ".reports", "compare two JSON reports; exit with 1 on a regression")
    diff.add_argument("old", type=Path)
    diff.add_argument("new", type=Path)
    diff.add_argument("--max-slowdown", type=float, metavar="FACTOR",
        help="count a slowdown by more than this factor, such as 1.5, as a regression")  # fmt: skip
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
    add("--backends", default="ort", metavar="NAMES", help=BACKENDS_HELP)
    _add_backends_from(parser)
    add("--require", metavar="NAMES", help="add these, and fail unless each really ran a model")
    add("--benchmark", action="store_true", help="time each backend on the first inputs")
    add("--strict", action="store_true", help="fail a pass that left something unchecked (pass*)")
    add("--timeout", type=float, default=defaults.timeout, metavar="SECONDS",
        help="limit for each stage of a backend (default: %(default)g)")  # fmt: skip
    add("--diagnose", default="auto", metavar="auto|off|SECONDS",
        help="time to find each failure's cause and a remedy (default: auto)")  # fmt: skip
    add("--artifacts", type=Path, metavar="DIR",
        help=f"where failed checks leave their files (default: {defaults.artifacts})")  # fmt: skip
    add("--report", action="append", default=[], type=Path, metavar="PATH",
        help="write a .json, .md or .html report; may be repeated")  # fmt: skip


def _add_replay_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="a recording, or one row's folder")
    _add_run_options(parser)
    add("--junitxml", "--junit-xml", type=Path, metavar="PATH", help="write a JUnit report")
    add(
        "--baseline", type=Path, metavar="PATH", help="known results; only a change from them fails"
    )
    add("--baseline-update", action="store_true", help="write this run's results to --baseline")
    add("--metric", action="append", default=[], metavar="FILE.py:FUNCTION",
        help="the function that a tolerance names as its metric; may be repeated")  # fmt: skip
    add("--save", type=Path, metavar="DIR", help="write the graph of each row that passes")
    add("--cache", type=Path, metavar="DIR", help="keep compiled engines here")
    add("-k", action="append", default=[], metavar="TEXT",
        help="only the rows with this text in their test id; may be repeated")  # fmt: skip
    add("--shard", type=_shard, metavar="I/N", help="run only part I of N, counted from 1")
    add("-n", "--workers", default="1", metavar="N|auto",
        help="how many tests run at once, spread over the GPUs; auto is one per GPU")  # fmt: skip
    add("-v", "--verbose", action="store_true", help="show every row of a long matrix")


def _shard(text: str) -> tuple[int, int]:
    number, _, count = text.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise argparse.ArgumentTypeError(f"takes 1/3, 2/3 or the like, not {text!r}")
    return int(number), int(count)


def _add_check_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="the ONNX file")
    _add_run_options(parser)
    add("--shape", action="append", default=[], metavar="NAME=SIZES",
        help="an input's shape (image=1,3,224,224) or a dynamic size (batch=4)")  # fmt: skip
    add("--inputs", action="append", default=[], type=Path, metavar="PATH",
        help="an .npz file, or a test_data_set folder, or a folder of those")  # fmt: skip
    add("--outputs", action="append", default=[], type=Path, metavar="NPZ",
        help="the expected outputs; give one for each --inputs, in the same order")  # fmt: skip
    add("--reference", metavar="ort|onnx|FILE",
        help="the runtime, or the graph in float32, to compare with where no outputs are given "
        "(default: onnxruntime, and for ort itself the ONNX reference)")  # fmt: skip
    add("--rtol", type=float, help="relative tolerance; give it with --atol")
    add("--atol", type=float, help="absolute tolerance; give it with --rtol")
    add("--min-cosine", type=float, help="the least cosine similarity that passes")
    add("--axis", type=int, help="the axis of --min-cosine's slices and --min-agreement's classes")
    add("--min-agreement", type=float, help="the least share of equal argmaxes that passes")
    add("--metric", metavar="FILE.py:FUNCTION", help="your own score of (actual, expected)")
    add("--at-least", type=float, help="the least value of --metric that passes")
    add("--max", action="append", default=[], metavar="NAME=SIZE",
        help="the limit of a dynamic size (batch=32) or of an axis (image:2=640)")  # fmt: skip
    add("--min", action="append", default=[], metavar="NAME=SIZE", help="likewise, its least size")
    add("--ranges", metavar="DICT", help="each input's legal values: \"{'image': (0, 255)}\"")
    add("--no-probes", action="store_true", help="run only the given or the generated inputs")
    add("--effort", type=float, default=1, help="multiplies the work that probes may take")
    add("--seed", type=int, default=0, help="seed for the generated inputs and the probes")
