"""Starts systems when they are first needed, and keeps them for the rounds that follow."""

import gc
import json
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, cast

from sglang_repro.harness.config import class_attribute, system_arguments, system_factory
from sglang_repro.harness.load.wrapper import SystemWrapper
from sglang_repro.harness.systems.environment import reset_peak_memory
from sglang_repro.harness.systems.quality import Reference
from sglang_repro.harness.systems.warm_up import warm_up
from sglang_repro.protocol import Ceilings, System, Unsupported
from sglang_repro.results.record import Quality
from sglang_repro.results.secrets import without_secrets


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {without_secrets(warning)}", file=sys.stderr)


class _WithDefaults(SystemWrapper):
    def __getattr__(self, name: str) -> Any:
        try:
            return getattr(self.wrapped, name)
        except AttributeError:
            default = getattr(System, name)
            return default.__get__(self.wrapped) if callable(default) else default


def with_defaults(system: object) -> System:
    """A user's system need not inherit from System. It still gets the defaults of what it leaves out."""
    return cast(System, system if System in type(system).__mro__ else _WithDefaults(system))


def require_able(system: Mapping[str, Any], needs: frozenset[str]) -> None:
    lacks = class_attribute(system, "lacks")
    if lacking := lacks.keys() & needs:
        raise Unsupported(lacks[min(lacking)])


class Systems:
    """A baseline may take a minute to start, so several live at once, all paused but one.

    Not so two in this process, whose peak memory would mix, nor two on a GPU, which each fill it.
    """

    def __init__(self) -> None:
        self._live: dict[str, tuple[System, dict[frozenset[str], bool]]] = {}
        self._reference, self._qualities = cache(Reference), dict[str, Quality]()

    def ready(
        self, system: Mapping[str, Any], needs: frozenset[str], concurrency: int, timeout_s: float | None
    ) -> tuple[System, bool]:
        """Started, and warmed up for a workload with these needs; and whether the warm-up ended in time."""
        key = _key(system)
        if key not in self._live:
            self._start(system)
        backend, warmed = self._live[key]
        for live, _ in self._live.values():
            live.set_paused(live is not backend)
        if needs not in warmed:
            warmed[needs] = warm_up(backend, concurrency, needs, timeout_s)
            gc.freeze()  # A full collection of all that torch imports would stop a repeat for 0.3 s.
        return backend, warmed[needs]

    def _start(self, system: Mapping[str, Any]) -> None:
        self._make_room(for_own_engine=class_attribute(system, "is_own_engine"))
        backend = with_defaults(system_factory(system)())
        self._make_room(for_own_engine=backend.is_own_engine)  # A function's result is known only now.
        self._live[_key(system)] = backend, {}
        warn(backend.info().warnings)

    def _make_room(self, *, for_own_engine: bool) -> None:
        for key, (other, _) in list(self._live.items()):
            info = other.info()
            runs_here = other.is_own_engine or info.in_process
            if (for_own_engine and runs_here) or info.details.get("device") == "cuda":
                self._stop(key)
                del other
                gc.collect()

    def ceilings(self, system: Mapping[str, Any]) -> Ceilings | None:
        """Measured anew for each round, since a shared machine's speed drifts."""
        ceilings = self._live[_key(system)][0].ceilings()
        reset_peak_memory()  # The measurement's own memory is no part of the system's.
        return ceilings

    def quality(self, system: Mapping[str, Any], model_path: str) -> Quality | None:
        """Measured once for each system. None for float32, and for one not known to run these weights."""
        backend = self._live[key := _key(system)][0]
        info = backend.info()
        quantization = info.details.get("quantization")
        if (
            quantization is None
            or (info.dtype, quantization) == ("float32", "none")
            or info.model.get("random_weights")
        ):
            return None
        if key not in self._qualities:
            if "logprobs" in backend.lacks:
                raise Unsupported(backend.lacks["logprobs"])
            self._qualities[key] = self._reference(model_path).compare(backend)
        return self._qualities[key]

    def stop(self, system: Mapping[str, Any]) -> None:
        self._stop(_key(system))

    def keep_only(self, systems: Iterable[Mapping[str, Any]]) -> None:
        for key in self._live.keys() - set(map(_key, systems)):
            self._stop(key)

    def _stop(self, key: str) -> None:
        if key in self._live:
            self._live.pop(key)[0].shutdown()
            gc.unfreeze()

    def close(self) -> None:
        self.keep_only([])


def _key(system: Mapping[str, Any]) -> str:
    return json.dumps(system_arguments(system), sort_keys=True)
