"""Replicas on virtual time: the real router, before engines that take turns in one process."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from sglang_repro.protocol import GenerateRequest, Generation, Span
from sglang_repro.runtime.core.engine_core import EngineCore, as_fault
from sglang_repro.runtime.core.loop import Call, EngineLoop
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.parallel.placed import for_one_replica, on_replica
from sglang_repro.runtime.policies.routing.base import RoutedCall
from sglang_repro.runtime.policies.routing.router import Router
from sglang_repro.runtime.profiling.recorder import Demand
from sglang_repro.runtime.requests.request import HintRequest
from sglang_repro.runtime.scheduling.schedule_batch import Chunk

Charged = Callable[[Sequence[Chunk]], Sequence[Chunk]]
"""Takes a step's chunks, and returns the part of them that takes time."""


Start = Callable[[EngineOptions, Charged | None], tuple[EngineCore, EngineLoop]]
"""Starts one replica."""


class SimulatedReplicas:
    def __init__(
        self, router: Router, options: EngineOptions, start: Start, charged: Charged | None = None
    ) -> None:
        self._router, self._lock = router, threading.RLock()
        self._evicted: dict[int, list[list[int]]] = {number: [] for number in router.alive}
        self._calls = dict.fromkeys(router.alive, 0)
        self.cores: dict[int, EngineCore] = {}
        self._loops: dict[int, EngineLoop] = {}
        for number, evicted in self._evicted.items():
            own = replace(deepcopy(for_one_replica(options)), on_evict=evicted.append)
            self.cores[number], self._loops[number] = start(own, charged)

    def submit(self, calls: Sequence[Call]) -> None:
        placed: defaultdict[int, list[Call]] = defaultdict(list)
        for replica, call in filter(None, map(self.place, calls)):
            placed[replica].append(call)
        for replica, own in placed.items():
            self.send(replica, own)

    def place(self, call: Call) -> tuple[int, Call] | None:
        """The replica, and the call to `send` there. If the policy fails, so does the call."""
        request = call.request
        try:
            with self._lock:
                routed = self._router.place(request.sequences[0])
        except Exception as error:
            call.settle(error=as_fault(error))
            return None

        def on_progress(reply: Generation) -> None:
            request.streams = call.on_progress is not None
            with self._lock:
                self._hear_evictions(routed.replica)
                self._router.hear_first_token(routed)
            if call.on_progress:
                call.on_progress(reply)

        request.streams = isinstance(request.source, GenerateRequest)  # Until its first token, at least.
        sent = Future[Any]()
        sent.add_done_callback(partial(self._finish, call, routed))
        call.future.add_done_callback(lambda _: sent.cancel())
        return routed.replica, Call(request, sent, on_progress)

    def send(self, replica: int, calls: Sequence[Call]) -> None:
        self._loops[replica].submit(calls)

    def end_program(self, program: str) -> None:
        for loop in self._loops.values():
            loop.end_program(program)
        with self._lock:
            self._router.policy.on_program_end(program)

    def stats(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for loop in self._loops.values():
            total.update(loop.stats())
        return {**total, **{f"calls_on_replica_{number}": count for number, count in self._calls.items()}}

    def record_timeline(self, demand: Demand) -> Callable[[], list[Span]]:
        stops = {number: loop.record_timeline(demand) for number, loop in self._loops.items()}
        return lambda: [replace(span, replica=number) for number, stop in stops.items() for span in stop()]

    def flush_cache(self) -> None:
        for loop in self._loops.values():
            loop.flush_cache()
        with self._lock:
            for evicted in self._evicted.values():
                evicted.clear()
            self._router.flush()

    def stop(self) -> None:
        for loop in self._loops.values():
            loop.stop()

    def _hear_evictions(self, replica: int) -> None:
        self._router.hear_evictions(replica, self._evicted[replica])
        self._evicted[replica].clear()

    def _finish(self, call: Call, routed: RoutedCall, sent: Future[Any]) -> None:
        try:
            with self._lock:
                self._hear_evictions(routed.replica)
                try:
                    self._router.hear_reply(routed, reply := sent.result())
                finally:
                    self._router.finish(routed)
                self._calls[routed.replica] += not isinstance(call.request, HintRequest)
        except Exception as error:
            call.settle(error=error)
        else:
            call.settle(on_replica(reply, routed.replica))
