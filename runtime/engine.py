"""The in-process engine: the Python API, and the language's back end."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self

from sglang_repro.protocol import (
    Clock,
    GenerateRequest,
    Generation,
    Message,
    ScoreRequest,
    Scores,
    SystemInfo,
    Visual,
    finished,
)
from sglang_repro.runtime.assembly import assemble
from sglang_repro.runtime.calls.base import Call, Reply
from sglang_repro.runtime.core import EngineCore
from sglang_repro.runtime.generate_api import Settings, parse_arguments
from sglang_repro.runtime.lockstep import LockstepClock
from sglang_repro.runtime.loop import EngineLoop
from sglang_repro.runtime.models.checkpoint import DEFAULT_MODEL
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.stopwatch import Stopwatch
from sglang_repro.runtime.submission import Submission


class Engine:
    """Runs a model in this process. Any thread may call it.

    `model_path` is a Hub name or a folder. The other keywords are the harness's `system.*` settings.
    """

    def __init__(self, model_path: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        options = EngineOptions.from_dict(settings)
        make_scheduler = options.scheduler_factory()
        parts = assemble(os.fspath(model_path), options)
        self._intake, self._info, self._runner_counts = parts.intake, parts.info, parts.runner.counts
        self.tokenizer, self.chat_template = parts.intake.tokenizer, parts.intake.tokenizer.chat_template
        self._keeps_prefixes = options.cache != "none"
        self._tree_time = tree_time = Stopwatch()

        def timed_scheduler() -> Scheduler:
            scheduler = make_scheduler(kv_tokens)
            tree_time.watch(scheduler.index, scheduler.index.operations)
            return scheduler

        kv_tokens = parts.intake.kv_tokens
        self.clock = LockstepClock() if options.lockstep else Clock()
        self._loop = EngineLoop(EngineCore(timed_scheduler, parts.runner, self.clock), self.clock)
        # Also runs at exit, so that the interpreter is not torn down under a forward pass.
        self._stop = weakref.finalize(self, self._loop.stop)

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Settings | Sequence[Settings] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Complete a prompt, or a list of them. Returns a dict, a list of dicts, or an iterator if streaming.

        The options are `input_ids`, `image_data`, `video_data`, `return_logprob`, `logprob_start_len`,
        `top_logprobs_num` and `priority`.
        If any prompt is refused, ValueError is raised and none of this call's prompts runs.
        """
        arguments = parse_arguments(prompt, sampling_params, **options)
        submission = self.prepare(arguments.requests, stream=stream)
        submission.check()
        if stream:
            return (arguments.update(*update) for update in submission)
        return arguments.results(submission.results())

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Settings | Sequence[Settings] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`, with an async iterator if streaming. Cancelling the task cancels the requests."""
        arguments = await asyncio.to_thread(parse_arguments, prompt, sampling_params, **options)
        submission = await asyncio.to_thread(self.prepare, arguments.requests, stream=stream)
        await submission.async_check()

        async def updates() -> AsyncIterator[dict[str, Any]]:
            try:
                async for update in submission:
                    yield arguments.update(*update)
            finally:  # Closing this generator does not close the one that it reads.
                submission.cancel()

        return updates() if stream else arguments.results(await submission.async_results())

    def prepare(self, requests: Sequence[GenerateRequest], *, stream: bool) -> Submission:
        return Submission(requests, self._intake, self._loop, self.clock, stream)

    def submit_generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None = None
    ) -> Future[Generation]:
        return self._submit(self._intake.generate(request, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        return self._submit(self._intake.score(request))

    def submit_hint(self, prefix: str, visuals: Sequence[Visual] = ()) -> Future[None]:
        # Without a cache it would be wasted work, and make that ablation look worse than it is.
        return self._submit(self._intake.hint(prefix, visuals)) if self._keeps_prefixes else finished()

    def _submit(self, call: Call[Reply]) -> Future[Reply]:
        self._loop.submit([call])
        return call.future

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return self.chat_template.render(messages, add_generation_prompt)

    def info(self) -> SystemInfo:
        return self._info

    def stats(self) -> dict[str, int]:
        return self._loop.ask(EngineCore.stats) | self._runner_counts

    def timings(self) -> dict[str, float]:
        return {"tree": self._tree_time.seconds}

    def flush_cache(self) -> None:
        """Drop every cached prefix and image that no running request is using."""
        if self._intake.vision is not None:
            self._intake.vision.forget()
        self._loop.ask(EngineCore.flush_cache)

    def shutdown(self) -> None:
        """Fail unfinished requests, and free the model and the pool."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
