"""A sweep is resumed only on the inputs that its finished cells had, or its table would mix two."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from sglang_repro.harness.config import RunConfig
from sglang_repro.harness.data.workload import Workload
from sglang_repro.harness.measure.input_hashes import local_inputs, module_hash
from sglang_repro.inputs.checkpoint import Repository


def require_same_inputs(
    name: object, stored: Mapping[str, Any], config: RunConfig, workload: Workload
) -> None:
    """`stored` is a finished cell's result."""
    if changed := next(_changes(stored, config, workload), None):
        raise ValueError(f"{changed} has changed since {name} was measured; give the sweep a new out")


def _changes(stored: Mapping[str, Any], config: RunConfig, workload: Workload) -> Iterator[str]:
    before = stored["workload"]
    if before.get("source", workload.source) != workload.source:
        yield "the workload's file"
    first = replace(workload, tasks=workload.tasks[: before["size"]])
    if (before["fingerprint"], before["full_size"]) != (first.fingerprint(), len(workload.tasks)):
        yield "the workload's data"
    now = local_inputs(config, workload)
    yield from (
        f"what {name} names" for name, was in stored.get("inputs", {}).items() if now.get(name) != was
    )
    for name, was in stored.get("modules", ()):
        if module_hash(name) not in (was, None):  # What cannot be found is no longer in use.
            yield f"the module {name}"
    if (revision := stored["model"].get("revision")) and revision != Repository(config.model.path).revision:
        yield "the model's revision"
