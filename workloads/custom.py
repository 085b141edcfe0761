"""A user's own program, from a Python file anywhere. docs/traffic.md says what the file defines."""

import hashlib
import runpy
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sglang_repro.harness.data import DataSource
from sglang_repro.harness.workload import Task, Workload, take
from sglang_repro.lang.program import Program


def build(data: DataSource, path: str, size: int | None) -> Workload:
    file = Path(path).expanduser()
    if not file.is_file():
        raise ValueError(f"workload.path={path} is not a file")
    data.note_own()
    sys.path.insert(0, str(file.resolve().parent))  # As when Python runs it: its neighbours can be imported.
    try:
        names = runpy.run_path(str(file), run_name=file.stem)
        inputs: Any = names["inputs"]() if callable(names.get("inputs")) else names.get("inputs")
        is_listed = isinstance(inputs, Iterable) and not isinstance(inputs, str | Mapping)
        arguments: list[Any] = take(inputs, size, None) if is_listed else []
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise ValueError(f"{place}: {type(error).__name__}: {error}") from error

    programs = {value for value in names.values() if isinstance(value, Program)}
    program = names.get("program", programs.pop() if len(programs) == 1 else None)
    if not isinstance(program, Program):
        raise ValueError(f"{path} must define one @sgl.function, or name one of them `program`")
    if not arguments or not all(isinstance(one, Mapping) for one in arguments):
        raise ValueError(f"{path} must define `inputs`: a list of dicts of the program's arguments")
    for number, one in enumerate(arguments, 1):
        try:
            program.require_arguments(one)
        except TypeError as error:
            raise ValueError(f"{path}, input {number}: {error}") from None
    judge = names.get("is_correct")
    return Workload(
        "custom",
        [Task(f"input/{number}", program, one) for number, one in enumerate(arguments, 1)],
        judge and (lambda task, variables: bool(judge(task.arguments, variables))),
        needs=frozenset(names.get("needs", ())),
        source=hashlib.sha256(file.read_bytes()).hexdigest()[:16],
    )
