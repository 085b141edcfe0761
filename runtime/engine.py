"""The in-process engine: the Python API, and the language's back end."""

import asyncio
import os
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, Self

import torch

from sglang_repro.protocol import (
    Backend,
    Ceilings,
    Clock,
    GenerateRequest,
    Generation,
    Message,
    ScoreRequest,
    Scores,
    Span,
    SystemInfo,
    Visual,
    finished,
)
from sglang_repro.runtime.assembly import describe, load_vision, make_intake
from sglang_repro.runtime.calls.base import Call, Reply
from sglang_repro.runtime.core import EngineCore
from sglang_repro.runtime.devices import CPU, choose_device
from sglang_repro.runtime.generate_api import Settings, parse_arguments
from sglang_repro.runtime.kernels.cpu import release_threads
from sglang_repro.runtime.lockstep import LockstepClock
from sglang_repro.runtime.lookahead import LookaheadCore
from sglang_repro.runtime.loop import EngineLoop, Executor
from sglang_repro.runtime.models.checkpoint import DEFAULT_MODEL
from sglang_repro.runtime.models.opened import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.parallel.ranks import Ranks
from sglang_repro.runtime.placement import Placement, place
from sglang_repro.runtime.roofline import Demand, measure_ceilings
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.stopwatch import Stopwatch
from sglang_repro.runtime.submission import Submission


class Engine(Backend):
    """Runs a model. Any thread may call it.

    `model_path` is a Hub name or a folder. The other keywords are the harness's `system.*` settings.
    """

    def __init__(self, model_path: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        self._options = options = EngineOptions.from_dict(settings)
        make_scheduler = options.scheduler_factory()
        self._device = CPU if options.has_replicas else choose_device(options.device)
        model = OpenedModel(os.fspath(model_path), options.random_weights, options.shape)
        self.tokenizer, self.chat_template = model.tokenizer, model.tokenizer.chat_template
        self.clock = self._make_clock()
        self._tree_time = Stopwatch()
        with ExitStack() as cleanup:
            vision = load_vision(model, options, self._device)  # First: a GPU's pool takes all that is left.
            self._loop, placement = self._start(model, make_scheduler, cleanup)
            cleanup.callback(self._loop.stop)
            self._intake = make_intake(model, options, placement.kv_tokens, vision)
            self._info = describe(model, options, placement)
            # Also runs at exit, so that the interpreter is not torn down under a forward pass.
            self._stop = weakref.finalize(self, cleanup.pop_all().close)
        release_threads()

    def _make_clock(self) -> Clock:
        return LockstepClock() if self._options.lockstep else Clock()

    def _make_runner(self, model: OpenedModel, cleanup: ExitStack) -> tuple[Any, Placement]:
        if self._options.tp == 1:
            return place(model, self._options, self._device, Shard.of(model.config))
        ranks = Ranks(model, self._options, self._device)
        cleanup.callback(ranks.stop)
        return ranks, ranks.placement

    def _start(
        self, model: OpenedModel, make_scheduler: Callable[..., Scheduler], cleanup: ExitStack
    ) -> tuple[Executor, Placement]:
        if self._options.has_replicas:
            from sglang_repro.runtime.parallel.replicas import Replicas  # Ray is an extra.

            replicas = Replicas(model.checkpoint.name, self._options)
            return replicas, replicas.placement
        runner, placement = self._make_runner(model, cleanup)
        tree_time = self._tree_time

        def timed_scheduler() -> Scheduler:
            scheduler = make_scheduler(placement.kv_tokens, placement.details["device"])
            tree_time.watch(scheduler.index, scheduler.index.operations)
            return scheduler

        core = (LookaheadCore if placement.runs_ahead else EngineCore)(timed_scheduler, runner, self.clock)
        return EngineLoop(core, self.clock), placement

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
        return (
            finished() if self._options.cache == "none" else self._submit(self._intake.hint(prefix, visuals))
        )

    def _submit(self, call: Call[Reply]) -> Future[Reply]:
        self._loop.submit([call])
        return call.future

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        return self.chat_template.render(messages, add_generation_prompt)

    def info(self) -> SystemInfo:
        return self._info

    def stats(self) -> dict[str, int]:
        vision = self._intake.vision
        return {"encoded_pictures": vision.encoded_pictures if vision else 0} | self._loop.stats()

    def timings(self) -> dict[str, float]:
        return {} if self._options.has_replicas else {"tree": self._tree_time.seconds}

    def ceilings(self) -> Ceilings | None:
        """For the harness: measures the machine, which takes half a second. None with replicas."""
        if not isinstance(self._loop, EngineLoop):
            return None
        # On the engine's own thread, which has the OpenMP workers.
        one = self._loop.ask(lambda _: measure_ceilings(self._device, getattr(torch, str(self._info.dtype))))
        return one.times(1 if self._device == CPU else self._options.tp)

    def record_steps(self) -> Callable[[], list[Span]]:
        """For the harness: records until the returned function is called."""
        loop, config, dtype = self._loop, self._intake.model, getattr(torch, str(self._info.dtype))
        if not isinstance(loop, EngineLoop):
            return list
        weight_bytes = min(config.stored_dtype.itemsize, dtype.itemsize)
        loop.ask(
            lambda core: core.start_recording(Demand(config, weight_bytes, dtype, self._intake.kv_tokens))
        )
        return lambda: loop.ask(EngineCore.stop_recording)

    def flush_cache(self) -> None:
        """Drop every cached prefix and image that no running request is using."""
        if self._intake.vision is not None:
            self._intake.vision.forget()
        self._loop.flush_cache()

    def shutdown(self) -> None:
        """Fail unfinished requests, and free the model and the pool."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
