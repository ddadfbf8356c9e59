"""This package is the `tvmsched` command."""

from __future__ import annotations

import argparse
import functools
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from tvmsched import __version__
from tvmsched.cli import commands, generate
from tvmsched.compiler import background
from tvmsched.errors import Error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = [part.strip() for part in sizes.lower().strip("()[]").replace("x", ",").split(",")]
    if not name or not all(part.isdecimal() for part in parts if part):
        raise argparse.ArgumentTypeError(f"{text!r} is not like image=1,3,224,224")
    return name, tuple(int(part) for part in parts if part)


def _pair(example: str, text: str) -> tuple[str, str]:
    key, _, value = text.rpartition("=")
    if not (key and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
    return key, value


def _bound(text: str) -> tuple[str, int | range]:
    name, sizes = _pair(example := "batch=8, batch=1:8 or height=32:1024:32", text)
    if not re.fullmatch(r"\d+(:\d+(:0*[1-9]\d*)?)?", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")
    first, *rest = map(int, sizes.split(":"))
    return name, range(first, rest[0] + 1, *rest[1:]) if rest else first


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 127.0.0.1:9190")
    return host, int(port)


def _warn(message: object, *_: object, **__: object) -> None:
    print(f"tvmsched: warning: {message}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    reports = _Parser(add_help=False)
    reports.add_argument("--json", action="store_true", help="print the report as JSON")
    file = _Parser(add_help=False, parents=[reports])
    file.add_argument("model", type=Path, help="an ONNX file, or a model saved by `compile`")
    file.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME=1,3,224,224",
        help="fix an input that has a dynamic shape; may be repeated",
    )
    placing = _Parser(add_help=False)
    placing.add_argument("--threads", type=int, help="default: every usable core")
    placing.add_argument("--devices", metavar="cuda:0,cpu", help="those that it may use; or auto")
    for option, form, example, about in (
        ("--pin", "PATTERN=DEVICE", "op:Conv=cuda:0", "a glob on node names, or op: and a type"),
        (
            "--memory",
            "DEVICE=SIZE",
            "cuda:0=64MiB",
            "a budget for weights, activations and scratch",
        ),
    ):
        placing.add_argument(
            option,
            type=functools.partial(_pair, example),
            action="append",
            default=[],
            metavar=form,
            help=f"{about}; may be repeated, and the last match wins",
        )
    placing.add_argument("--placement", type=Path, metavar="FILE", help="pins, as `plan -o` writes")
    placing.add_argument(
        "--fallback", metavar="DEVICE", help="takes what a device can't do; default: cpu; or none"
    )
    placing.add_argument("--measure", action="store_true", help="place by timing, not by estimates")
    placing.add_argument("--exact", action="store_true", help="use no Winograd convolutions")
    placing.add_argument(
        "--precision", metavar="TYPE", help="let tensor cores round to float16, bfloat16 or tf32"
    )
    placing.add_argument("--tuning", type=Path, metavar="FILE", help="a log that `tune` wrote")
    placing.add_argument("--costs", type=Path, metavar="FILE", help="a cost table to place by")
    model, language = (_Parser(add_help=False, parents=[x, placing]) for x in (file, reports))
    inputs = _Parser(add_help=False, parents=[model])
    inputs.add_argument(
        "inputs",
        nargs="*",
        metavar="INPUT",
        help="FILE.npy for the next input, NAME=FILE.npy, or FILE.npz holding inputs by name",
    )

    parser = _Parser(prog="tvmsched", description="Compile ONNX models with TVM and run them.")
    parser.add_argument("--version", action="version", version=f"tvmsched {__version__}")
    choices = parser.add_subparsers(dest="command", required=True)
    added = {}
    for name, action, parent in (
        ("run", commands.run, inputs),
        ("bench", commands.bench, inputs),
        ("check", commands.check, inputs),
        ("plan", commands.plan, model),
        ("compile", commands.compile_, model),
        ("tune", commands.tune, inputs),
        ("generate", generate.generate, language),
        ("serve", commands.serve, reports),
        ("devices", commands.devices, reports),
    ):
        summary = action.__doc__
        added[name] = choices.add_parser(name, parents=[parent], help=summary, description=summary)
        added[name].set_defaults(action=action)
    generate.add_arguments(added["generate"])
    added["run"].add_argument(
        "-o",
        "--output",
        type=Path,
        help="write the outputs to FILE.npz, or the only one to FILE.npy",
    )
    added["compile"].add_argument(
        "-o",
        "--output",
        type=Path,
        help="FILE.so is a library for C; default: the model's path, ending in .tvms",
    )
    added["compile"].add_argument(
        "--state",
        type=functools.partial(_pair, "past.*=present.*"),
        action="append",
        default=[],
        metavar="INPUT=OUTPUT",
        help="have an output become an input of a session's next call; may be repeated",
    )
    added["compile"].add_argument(
        "--bound",
        type=_bound,
        action="append",
        default=[],
        metavar="NAME=[LEAST:]MOST[:STEP]",
        help="the sizes that a library takes along a symbolic dimension; may be repeated",
    )
    added["compile"].add_argument("--name", help="what a library's functions start with")
    added["plan"].add_argument("-o", "--output", type=Path, help="write a placement file to edit")
    added["plan"].add_argument("--picture", type=Path, help="draw it to FILE.html, .svg or .dot")
    added["plan"].add_argument(
        "--save-costs", type=Path, metavar="FILE", help="write its cost table"
    )
    added["plan"].add_argument(
        "--intended", action="store_true", help="as if no device were absent"
    )
    added["tune"].add_argument(
        "-o", "--output", type=Path, help="the log; default: the model's path, ending in .jsonl"
    )
    added["tune"].add_argument("--seconds", type=float, default=60, help="default: 60")
    added["tune"].add_argument("--trials", type=int, help="stop after this many")
    added["tune"].add_argument("--plot", type=Path, help="draw the best time to FILE.svg")
    added["serve"].add_argument("--host", default="127.0.0.1", help="default: only this machine")
    added["serve"].add_argument("--port", type=int, default=9090, help="0 picks a free one")
    added["serve"].add_argument("--threads", type=int, help="default: every usable core")
    added["serve"].add_argument(
        "--tracker", type=_address, metavar="HOST:PORT", help="TVM's, to join"
    )
    added["serve"].add_argument("--key", default="", help="what the tracker is to call this server")
    added["bench"].add_argument("--trace", type=Path, help="write a run's timeline, for Perfetto")
    added["check"].add_argument(
        "--expected", type=Path, help="the right outputs, as `run -o` writes; default: the CPU's"
    )
    added["bench"].add_argument("--number", type=int, default=10, help="calls in each measurement")
    added["bench"].add_argument("--repeat", type=int, default=5, help="measurements")
    added["bench"].add_argument("--profile", action="store_true", help="also time each kernel")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # Inputs may come after options, which argparse leaves over when there are subcommands.
    options, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    if rest:
        options.inputs += rest
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _warn
            options.action(options)
        sys.stdout.flush()
    except Error as error:
        print(f"tvmsched: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        background.abandon()
        return 130
    except BrokenPipeError:
        os.dup2(
            os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
        )  # or Python complains at exit
        return 141
    return 0
