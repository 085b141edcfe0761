"""The least that it takes to measure a system of one's own."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from sglang_repro.protocol import (
    GenerateRequest,
    Generation,
    Message,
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

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(THREADS, "backend")

    @abstractmethod
    def generate(self, request: GenerateRequest) -> Generation: ...

    def score(self, request: ScoreRequest) -> Scores:
        raise Unsupported(f"{type(self).__name__} does not define score, which select needs")

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        raise Unsupported(f"{type(self).__name__} does not define render_chat, which roles need")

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
