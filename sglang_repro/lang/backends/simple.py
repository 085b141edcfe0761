"""The least that it takes to measure a system of one's own."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    OnProgress,
    ScoreRequest,
    Scores,
    System,
    SystemInfo,
    Unsupported,
)

# In effect no limit, since a queue here would pass for the system's. Threads start as calls need them.
THREADS = 2**20


class SimpleBackend(System, ABC):
    """Define `generate`, which is called on many threads at once. The rest has defaults to override."""

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        """Not made in `__init__`, which a subclass need not call."""
        return ThreadPoolExecutor(THREADS, "backend")

    @abstractmethod
    def generate(self, request: GenerateRequest) -> Generation: ...

    def score(self, request: ScoreRequest) -> Scores:
        raise Unsupported(f"{type(self).__name__} does not define score, which select needs")

    def flush_cache(self) -> None:
        """Called before each repeat. Without an override, results are labelled warm."""
        return

    def info(self) -> SystemInfo:
        is_cold = type(self).flush_cache is not SimpleBackend.flush_cache
        return SystemInfo(
            None, None, None, {"path": "unknown"}, {} if is_cold else {"cache": "warm"}, (), False
        )

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        return self._threads.submit(self.generate, request)

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        return self._threads.submit(self.score, request)
