"""`system=simulated`: an engine that needs no weights and no hardware."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from sglang_repro.inputs.checkpoint import DEFAULT_MODEL
from sglang_repro.protocol import Ceilings, Clock, SystemInfo
from sglang_repro.runtime.core.engine_core import EngineCore
from sglang_repro.runtime.core.loop import EngineLoop, Executor
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.profiling.roofline import Demand
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.cost import HARDWARE, simulate_placement
from sglang_repro.runtime.simulation.replicas import SimulatedReplicas
from sglang_repro.runtime.simulation.runner import SimulatedRunner
from sglang_repro.runtime.worker.placement import Placement

WORDS_AMONG = 4000


class SimulatedEngine(Engine):
    is_simulated = True
    vocabulary: int
    """How many token ids it takes, for a replay that makes up its prompts."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] = DEFAULT_MODEL,
        hardware: str = "this_machine",
        **settings: Any,
    ) -> None:
        if hardware not in HARDWARE:
            raise ValueError(f"hardware={hardware} is not known; choose {', '.join(HARDWARE)}")
        asked = EngineOptions.from_dict(settings | {"lockstep": False})
        if asked.ray_address is not None:
            raise ValueError("the simulator runs its replicas in this process, so it takes no ray_address")
        self._hardware_name, self._replicas, self._virtual = hardware, asked.replicas, VirtualClock()
        options = replace(asked, lockstep=True, random_weights=True, device="cpu", replicas=1)
        super().__init__(model_path, **vars(options))

    def info(self) -> SystemInfo:
        info = super().info()
        return replace(info, warnings=(*info.warnings, *self._virtual.warnings))

    def timings(self) -> dict[str, float]:
        return {}

    def ceilings(self) -> Ceilings:
        return self._cost.ceilings

    def _demand(self) -> Demand:
        """The cost model's own, so that no step's work is counted twice."""
        return self._cost.demand

    def _make_clock(self) -> Clock:
        return self._virtual

    def _start(
        self, model: OpenedModel, make_scheduler: Callable[..., Scheduler], cleanup: ExitStack
    ) -> tuple[Executor, Placement]:
        options, clock, words = self._options, self._virtual, _words(model)
        self.vocabulary = model.config.vocabulary
        self._cost, placement = simulate_placement(self._hardware_name, model.config, options)

        def start(factory: Callable[..., Scheduler]) -> EngineLoop:
            runner = SimulatedRunner(self._cost, clock, placement.kv_tokens, options.host_kv_tokens, words)
            make = partial(factory, placement.kv_tokens, placement.details["device"], clock)
            return EngineLoop(EngineCore(make, runner, clock), clock)

        def start_replica(on_evict: Callable[[list[int]], None]) -> EngineLoop:
            return start(replace(deepcopy(options), on_evict=on_evict).scheduler_factory())

        if self._replicas == 1:
            return start(make_scheduler), placement
        router = options.make_router(self._replicas)
        details = {**placement.details, "replicas": self._replicas, "router": options.router}
        return SimulatedReplicas(router, start_replica), replace(placement, details=details)


def _words(model: OpenedModel) -> list[int]:
    tokenizer = model.tokenizer
    texts = {
        token: tokenizer.decode([token, token]) for token in range(min(WORDS_AMONG, model.config.vocabulary))
    }
    doubled = {token: text for token, text in texts.items() if re.fullmatch(r" ?([a-z]+) \1", text)}
    return [token for token, text in doubled.items() if tokenizer.encode_piece(text)[-1] == token] or list(
        texts
    )
