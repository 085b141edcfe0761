"""`system=simulated`: an engine that needs no weights and no hardware."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sglang_repro.inputs.checkpoint import DEFAULT_MODEL
from sglang_repro.protocol import Ceilings, Clock, SystemInfo
from sglang_repro.runtime.core.loop import Executor
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.profiling.roofline import Demand
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.simulation.clock import VirtualClock
from sglang_repro.runtime.simulation.core import SimulatedCore, SimulatedLoop
from sglang_repro.runtime.simulation.deployment import (
    THIS_MACHINE,
    Deployment,
    NoRoom,
    deploy,
    engine_options,
)
from sglang_repro.runtime.simulation.disaggregation import start_replicas
from sglang_repro.runtime.simulation.model import BORROWED, SimulatedModel
from sglang_repro.runtime.simulation.replicas import Charged
from sglang_repro.runtime.simulation.runner import SimulatedRunner
from sglang_repro.runtime.worker.placement import Placement

WORDS_AMONG = 4000
TIGHT_SHARE = 0.95


class SimulatedEngine(Engine):
    is_simulated = True
    vocabulary: int
    """How many token ids it takes, for a replay that makes up its prompts."""

    def __init__(
        self,
        model_path: str | os.PathLike[str] = DEFAULT_MODEL,
        hardware: str = THIS_MACHINE,
        **settings: Any,
    ) -> None:
        self._hardware, self._settings, self._virtual = hardware, settings, VirtualClock()
        if (asked := engine_options(hardware, settings)).ray_address is not None:
            raise ValueError("the simulator runs its replicas in this process, so it takes no ray_address")
        options = replace(asked, lockstep=True, random_weights=True, device="cpu", replicas=1)
        super().__init__(model_path, **vars(options))

    def info(self) -> SystemInfo:
        info = super().info()
        return replace(info, warnings=(*info.warnings, *self._virtual.warnings))

    def timings(self) -> dict[str, float]:
        return {}

    def ceilings(self) -> Ceilings:
        return self._deployment.cost.ceilings

    def _demand(self) -> Demand:
        """The cost model's own, so that no step's work is counted twice."""
        return self._deployment.demand

    def _open(self, model_path: str) -> OpenedModel:
        return SimulatedModel(model_path, self._options.shape)

    def _make_clock(self) -> Clock:
        return self._virtual

    def _start(
        self, model: OpenedModel, make_scheduler: Callable[..., Scheduler], cleanup: ExitStack
    ) -> tuple[Executor, Placement]:
        assert isinstance(model, SimulatedModel)
        self._deployment = deployment = self._deploy(model)
        options, placement = deployment.options, deployment.placement
        clock, words = self._virtual, _words(model)
        self.vocabulary = model.config.vocabulary

        def start(options: EngineOptions, charged: Charged | None) -> tuple[SimulatedCore, SimulatedLoop]:
            own = replace(deployment, options=options)
            if charged:  # It only decodes, so its requests have been through a front end already.
                own = replace(own, overheads=own.overheads._replace(request_us=0, prompt_token_us=0))
            core = SimulatedCore(own, SimulatedRunner(own, clock, words, charged), clock)
            return core, SimulatedLoop(core, clock)

        if options.replicas == 1 and not options.prefill_replicas and options.kv_link is None:
            return start(options, None)[1], placement
        executor, details = start_replicas(
            options, start, clock, placement.kv_tokens, deployment.demand.held_bytes
        )
        return executor, replace(placement, details=placement.details | details)

    def _deploy(self, model: SimulatedModel) -> Deployment:
        """Where an engine's default leaves no pool, whoever starts it has to give it more of the card."""
        notes = [] if model.has_tokenizer else [BORROWED]
        try:
            deployment = deploy(model.stated, self._hardware, **self._settings)
        except NoRoom:
            if self._options.mem_fraction_static:
                raise
            deployment = deploy(
                model.stated, self._hardware, **self._settings | {"mem_fraction_static": TIGHT_SHARE}
            )
            notes.append(
                f"The engine's default leaves too little room, so mem_fraction_static is {TIGHT_SHARE}."
            )
        placement = deployment.placement
        return replace(deployment, placement=replace(placement, warnings=(*placement.warnings, *notes)))


def _words(model: OpenedModel) -> list[int]:
    tokenizer, config = model.tokenizer, model.config
    among = (token for token in range(min(WORDS_AMONG, config.vocabulary)) if token not in config.eos_ids)
    texts = {token: tokenizer.decode([token, token]) for token in among}
    doubled = {token: text for token, text in texts.items() if re.fullmatch(r" ?([a-z]+) \1", text)}
    words = [token for token, text in doubled.items() if tokenizer.encode_piece(text)[-1] == token]
    return words or list(texts)
