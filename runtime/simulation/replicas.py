"""Replicas on virtual time: the real router, before engines that take turns in one process."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from sglang_repro.runtime.core.loop import Call, EngineLoop
from sglang_repro.runtime.policies.base import RouterPolicy
from sglang_repro.runtime.requests.request import HintRequest


class SimulatedReplicas:
    def __init__(
        self, router: RouterPolicy, start: Callable[[Callable[[list[int]], None]], EngineLoop]
    ) -> None:
        """`start` makes a replica that reports its evictions to the function given."""
        self._router, self._lock = router, threading.RLock()
        self._evicted: list[list[list[int]]] = [[] for _ in router.in_flight]
        self._loops = [start(evicted.append) for evicted in self._evicted]
        self._calls = [0] * len(self._loops)

    def submit(self, calls: Sequence[Call]) -> None:
        placed: defaultdict[int, list[Call]] = defaultdict(list)
        with self._lock:
            for call in calls:
                first = call.request.sequences[0]
                replica = self._router.place(first.keys[:], first.origin)
                placed[replica].append(call)
                call.future.add_done_callback(partial(self._finish, replica, call))
        for replica, own in placed.items():
            self._loops[replica].submit(own)

    def end_program(self, program: str) -> None:
        for loop in self._loops:
            loop.end_program(program)

    def stats(self) -> dict[str, int]:
        total: Counter[str] = Counter()
        for loop in self._loops:
            total.update(loop.stats())
        return {**total, **{f"calls_on_replica_{number}": count for number, count in enumerate(self._calls)}}

    def flush_cache(self) -> None:
        for loop in self._loops:
            loop.flush_cache()
        with self._lock:
            self._router.flush()
            for evicted in self._evicted:
                evicted.clear()

    def stop(self) -> None:
        for loop in self._loops:
            loop.stop()

    def _finish(self, replica: int, call: Call, _: Future[Any]) -> None:
        with self._lock:
            self._router.finish(replica, call.request.sequences[0].keys[:-1], self._evicted[replica][:])
            self._evicted[replica].clear()
            self._calls[replica] += not isinstance(call.request, HintRequest)
