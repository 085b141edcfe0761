"""The options with which a command reads a log."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.read.values import UNITS


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading the log").add_argument
    add("--field", action="append", default=[], metavar="NAME=PATH", help="as in prompt=obj.text")
    add("--since", type=float, metavar="SECONDS", help="after the first request")
    add("--until", type=float, metavar="SECONDS")
    add("--sample", type=float, default=1, metavar="SHARE", help="of whole conversations")
    add("--time-unit", choices=UNITS, help="of times that are numbers, where the format does not say")
    add("--block-size", type=int, metavar="TOKENS", help="of hash_ids, where the format does not say")


def trace_of(paths: Sequence[Path], options: argparse.Namespace, by: str | None = None) -> Trace:
    if not all("=" in field for field in options.field):
        raise ValueError("--field is NAME=PATH")
    fields = dict(field.split("=", 1) for field in options.field)
    window = options.since, options.until, options.sample
    return Trace(paths, fields, *window, time_unit=options.time_unit, block_size=options.block_size, by=by)
