"""A user's own program, from a Python file anywhere. docs/traffic.md says what the file defines."""

import hashlib
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.harness.measure.input_hashes import own_modules
from sglang_repro.lang.program import Program

NEEDS = ("regex", "images", "ignore_eos")


def build(data: DataSource, /, path: str, size: int | None, **parameters: Any) -> Workload:
    """A parameter goes to the file's `inputs` function if that names it, and else to the program."""
    file = Path(str(path)).expanduser()
    if not file.is_file():
        raise ValueError(f"workload.path={path} is not a file")
    data.origin = "local"
    _import_first_from(file.resolve().parent)
    with _blamed_on(file):
        names = runpy.run_path(str(file), run_name=file.stem)
        inputs: Any = names.get("inputs")
        if callable(inputs):
            named = inspect.signature(inputs).parameters
            inputs = inputs(**{name: parameters.pop(name) for name in named if name in parameters})
        is_listed = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping)
        arguments: list[Any] = take(inputs, size, None) if is_listed else []

    programs = {value for value in names.values() if isinstance(value, Program)}
    program = names.get("program", programs.pop() if len(programs) == 1 else None)
    if not isinstance(program, Program):
        raise ValueError(f"{path} must define one @sgl.function, or name one of them `program`")
    if not arguments or not all(isinstance(one, Mapping) for one in arguments):
        raise ValueError(f"{path} must define `inputs`: a list of dicts of the program's arguments")
    for name, value in parameters.items():
        try:
            program.bind(**{name: value})
        except TypeError:
            raise ValueError(
                f"workload.{name}: {program.__name__}() in {path} has no such parameter"
            ) from None
    arguments = [{**one, **parameters} for one in arguments]
    for number, one in enumerate(arguments, 1):
        try:
            program.require_arguments(one)
        except TypeError as error:
            raise ValueError(f"{path}, input {number}: {error}") from None
    needs = names.get("needs", ())
    if not isinstance(needs, list | tuple | set | frozenset) or not all(need in NEEDS for need in needs):
        raise ValueError(f"{path}: `needs` must be a list out of {', '.join(NEEDS)}, not {needs!r}")

    def is_correct(task: Task, variables: Mapping[str, Any]) -> bool:
        with _blamed_on(file):
            return bool(names["is_correct"](task.arguments, variables))

    return Workload(
        "custom",
        [Task(f"input/{number}", program, one) for number, one in enumerate(arguments, 1)],
        is_correct if names.get("is_correct") else None,
        is_sampled=bool(names.get("is_sampled")),
        needs=frozenset(needs),
        source=hashlib.sha256(file.read_bytes()).hexdigest()[:16],
        constants=_hash_of_constants(names),
    )


def _import_first_from(folder: Path) -> None:
    """As when Python runs a file. Another program of a sweep may have had neighbours of the same names."""
    sys.path.insert(0, str(folder))
    stale = set()
    for name, _ in own_modules():
        neighbour = folder / name.partition(".")[0]
        is_theirs = not str(Path(str(sys.modules[name].__file__)).resolve()).startswith(str(neighbour))
        if is_theirs and (neighbour.is_dir() or neighbour.with_suffix(".py").is_file()):
            stale.add(neighbour.name)
    for name in [name for name in sys.modules if name.partition(".")[0] in stale]:
        del sys.modules[name]


def _hash_of_constants(names: Mapping[str, Any]) -> str:
    public = {name: value for name, value in names.items() if not name.startswith("__")}
    texts = [value for value in public.values() if isinstance(value, str | list | tuple | dict)]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", ascii(texts)).encode()).hexdigest()[:16]


@contextmanager
def _blamed_on(file: Path) -> Iterator[None]:
    """An error in the user's code is bad input, and is named by its line."""
    try:
        yield
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        place = f"{file}, line {lines[-1]}" if lines else file
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error
