"""What the harness asks of an engine in order to measure it. Replicas give only a timeline."""

from collections.abc import Callable

import torch

from sglang_repro.inputs.devices import CPU
from sglang_repro.protocol import Ceilings, Span, System
from sglang_repro.runtime.core.loop import EngineLoop, Executor
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.profiling.roofline import Demand, measure_ceilings
from sglang_repro.runtime.profiling.stopwatch import Stopwatch
from sglang_repro.runtime.requests.input_processor import InputProcessor
from sglang_repro.runtime.worker.placement import Placement
from sglang_repro.runtime.worker.threads import default_threads


class MeasuredEngine(System):
    is_own_engine = True

    _options: EngineOptions
    _device: torch.device
    _placement: Placement
    _loop: Executor
    _tree_time: Stopwatch
    inputs: InputProcessor

    def timings(self) -> dict[str, float]:
        return {} if self._options.has_replicas else {"tree": self._tree_time.seconds}

    def ceilings(self) -> Ceilings | None:
        """Measures the machine, which takes half a second."""
        if not isinstance(self._loop, EngineLoop):
            return None
        dtype, threads = getattr(torch, self._placement.dtype), default_threads()
        # On the engine's own thread, which has the OpenMP workers.
        one = self._loop.ask(
            lambda _: measure_ceilings(self._device, dtype, threads, self._options.quantization)
        )
        return one.times(1 if self._device == CPU else self._options.tp)

    def record_steps(self) -> Callable[[], list[Span]]:
        if not isinstance(loop := self._loop, EngineLoop):
            return list
        loop.ask(lambda core: core.recorder.start(self._demand()))
        return lambda: loop.ask(lambda core: core.recorder.stop())

    def record_timeline(self) -> Callable[[], list[Span]]:
        return self._loop.record_timeline(self._demand())

    def _demand(self) -> Demand:
        return Demand(self.inputs.model, self._placement)
