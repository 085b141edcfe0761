"""How many threads a forward pass takes.

They wait for each other by spinning, which is quickest while each has a core. Once one has to share its core,
the others spin through its every pause, and all are slower than one alone. So other processes' cores are left
to them.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Thread

import psutil
import torch

from sglang_repro.inputs.machine import allowed_cpus, usable_cores
from sglang_repro.runtime.kernels.cpu import use_simd_threads

# Ten of the system's ticks, so that their rounding is small beside `TAKEN`.
WINDOW_S = 0.1
# A busy process that shares a core with one of our threads gets half of it.
TAKEN = 0.4


def default_threads() -> int:
    """OMP_NUM_THREADS has the last word. `torch.set_num_threads` can only lower the count."""
    asked = torch.get_num_threads()
    return asked if "OMP_NUM_THREADS" in os.environ else min(asked, len(usable_cores()))


def use_threads(count: int) -> None:
    """On this thread alone, in torch and in the SIMD kernels."""
    if torch.get_num_threads() != count:
        # Torch also makes it the default of threads to come, so that is read first, and then put back.
        default: list[int] = []
        _on_a_new_thread(lambda: default.append(torch.get_num_threads()))
        torch.set_num_threads(count)
        _on_a_new_thread(lambda: torch.set_num_threads(default[0]))
    use_simd_threads(count)


def _on_a_new_thread(work: Callable[[], None]) -> None:
    (thread := Thread(target=work)).start()
    thread.join()


class ThreadGovernor:
    def __init__(self, most: int) -> None:
        self._most = self.count = most
        self._cpus = allowed_cpus()
        self._since = self._idle_since = -WINDOW_S
        self._others_s = 0.0

    @contextmanager
    def fitted(self) -> Iterator[None]:
        """Held for a forward pass."""
        now = time.monotonic()
        if now - self._since >= WINDOW_S:
            others_s = _busy_seconds(self._cpus) - time.process_time()
            if now - self._idle_since < WINDOW_S:  # What ran while we were idle says nothing about now.
                taken = max(0, int((others_s - self._others_s) / (now - self._since) + 1 - TAKEN))
                self.count = max(1, min(self._most, len(self._cpus) - taken)) if taken else self._most
            self._since, self._others_s = now, others_s
        use_threads(self.count)
        yield
        self._idle_since = time.monotonic()


def _busy_seconds(cpus: list[int]) -> float:
    """A niced process gives way to us, unless we are one too."""
    times, is_niced = psutil.cpu_times(percpu=True), os.nice(0) > 0
    own = [times[cpu] for cpu in cpus if cpu < len(times)]
    return sum(one.user + one.system + one.nice * is_niced for one in own)
