"""The in-process engine: the Python API, and the language's back end."""

import asyncio
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Self

from sglang_repro.inputs.checkpoint import DEFAULT_MODEL
from sglang_repro.inputs.devices import CPU, choose_device
from sglang_repro.protocol import (
    Clock,
    GenerateRequest,
    Generation,
    Message,
    OnProgress,
    Origin,
    ScoreRequest,
    Scores,
    SystemInfo,
    Unsupported,
    Visual,
    finished,
)
from sglang_repro.runtime.core.assembly import (
    describe,
    load_vision,
    make_core,
    make_input_processor,
    open_model,
)
from sglang_repro.runtime.core.lockstep import LockstepClock
from sglang_repro.runtime.core.loop import SHUT_DOWN, Call, EngineLoop, Executor
from sglang_repro.runtime.core.measuring import MeasuredEngine
from sglang_repro.runtime.core.output_stream import OutputStream, collect
from sglang_repro.runtime.features.sessions import Sessions
from sglang_repro.runtime.kernels.cpu import release_threads
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.parallel.ranks import Ranks
from sglang_repro.runtime.profiling.stopwatch import Stopwatch
from sglang_repro.runtime.requests.arguments import GenerateArguments, Settings, parse_arguments
from sglang_repro.runtime.scheduling.schedule_batch import Runner
from sglang_repro.runtime.scheduling.scheduler import Scheduler
from sglang_repro.runtime.worker.placement import Placement, place


class Engine(MeasuredEngine):
    """Runs a model. Any thread may call it.

    `model_path` is a Hub name or a folder. The other keywords are the harness's `system.*` settings.
    """

    def __init__(self, model_path: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        self._options = options = EngineOptions.from_dict(settings)
        if (options.prefill_replicas or options.kv_link is not None) and not self.is_simulated:
            raise Unsupported(
                "prefill_replicas and kv_link exist only in the simulator; set system=simulated"
            )
        make_scheduler = options.scheduler_factory()
        self._device = CPU if options.has_replicas else choose_device(options.device)
        model = self._open(os.fspath(model_path))
        self.tokenizer, self.chat_template = model.tokenizer, model.tokenizer.chat_template
        self.generation_config = model.checkpoint.optional_json("generation_config.json")
        self.clock = self._make_clock()
        self.lora_names, self.reasoning_parser = tuple(options.lora_paths or ()), options.reasoning_parser
        self._sessions = Sessions(self.tokenizer, self.clock.now)
        self._tree_time = Stopwatch()
        self._process_failure: Callable[[], str | None] = lambda: None
        with ExitStack() as cleanup:
            vision = load_vision(model, options, self._device)  # First: a GPU's pool takes all that is left.
            self._loop, placement = self._start(model, make_scheduler, cleanup)
            cleanup.callback(self._loop.stop)
            self.inputs = make_input_processor(model, options, placement.kv_tokens, vision)
            cleanup.callback(self.inputs.decoding.compiler.close)
            self._info, self._placement = describe(model, options, placement), placement
            # Also runs at exit, so that the interpreter is not torn down under a forward pass.
            self._stop = weakref.finalize(self, cleanup.pop_all().close)
        release_threads()

    def _open(self, model_path: str) -> OpenedModel:
        return open_model(model_path, self._options)

    def _make_clock(self) -> Clock:
        return LockstepClock() if self._options.lockstep else Clock()

    def _start(
        self, model: OpenedModel, make_scheduler: Callable[..., Scheduler], cleanup: ExitStack
    ) -> tuple[Executor, Placement]:
        if self._options.has_replicas:
            from sglang_repro.runtime.parallel.replicas import Replicas  # Ray is an extra.

            replicas = Replicas(Engine, model, self._options)
            self._process_failure = replicas.failure
            return replicas, replicas.placement
        runner: Runner
        if self._options.tp == 1:
            runner, placement = place(model, self._options, self._device, Shard.of(model.config))
        else:
            runner = ranks = Ranks(model, self._options, self._device)
            cleanup.callback(ranks.stop)
            self._process_failure, placement = ranks.failure, ranks.placement
        tree_time, clock = self._tree_time, self.clock  # Its thread must not keep the engine alive.

        def timed_scheduler() -> Scheduler:
            scheduler = make_scheduler(
                placement.kv_tokens, placement.details["device"], clock, placement.layout
            )
            tree_time.watch(scheduler.index, scheduler.index.operations)
            return scheduler

        core = make_core(self._options, placement, timed_scheduler, runner, self.clock)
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
        `top_logprobs_num`, `priority`, `lora_path`, `cache_salt`, `session_params` and `reasoning_parser`.
        If any prompt is refused, ValueError is raised and none of this call's prompts runs.
        """
        arguments = self._parse(prompt, sampling_params, options)
        outputs = self.prepare(arguments.requests, stream=stream)
        outputs.check()
        if stream:
            return outputs.updates(arguments.update)
        return arguments.results(outputs.results())

    async def async_generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Settings | Sequence[Settings] | None = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """As `generate`, with an async iterator if streaming. Cancelling the task cancels the requests."""
        arguments = await asyncio.to_thread(self._parse, prompt, sampling_params, options)
        preparing = asyncio.create_task(asyncio.to_thread(self.prepare, arguments.requests, stream=stream))
        try:
            outputs = await asyncio.shield(preparing)
        except asyncio.CancelledError:  # Its thread goes on, and would leave a session's turn running.
            with suppress(Exception):
                (await preparing).cancel()
            raise
        await outputs.async_check()
        if stream:
            return outputs.async_updates(arguments.update)
        return arguments.results(await collect(outputs))

    def _parse(self, prompt: Any, sampling_params: Any, options: dict[str, Any]) -> GenerateArguments:
        options.setdefault("reasoning_parser", self.reasoning_parser)
        return parse_arguments(prompt, sampling_params, **options)

    def open_session(self, capacity_of_str_len: int | None = None, session_id: str | None = None) -> str:
        """Returns the id for `session_params`. The capacity is unused: the context is the limit."""
        return self._sessions.open(session_id)

    def close_session(self, session_id: str, cache_salt: str | None = None) -> None:
        self._sessions.close(session_id, cache_salt)
        self.end_program(session_id)

    def prepare(self, requests: Sequence[GenerateRequest], *, stream: bool) -> OutputStream:
        return OutputStream(requests, self._call, self._loop, self.clock, stream)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        return self._submit(self._call(request, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        return self._submit(Call(self.inputs.score(request), Future()))

    def submit_hint(
        self,
        prefix: str,
        visuals: Sequence[Visual] = (),
        origin: Origin = Origin(),
        add_special_tokens: bool = True,
    ) -> Future[None]:
        # Without a cache it would be wasted work, and make that ablation look worse than it is.
        if self._options.cache == "none":
            return finished()
        return self._submit(Call(self.inputs.hint(prefix, visuals, origin, add_special_tokens), Future()))

    def end_program(self, program: str) -> None:
        self._loop.end_program(program)

    def _call(self, request: GenerateRequest, on_progress: OnProgress) -> Call:
        future: Future[Generation] = Future()
        if request.session is not None:
            request, future = self._sessions.continued(request, request.session)
            on_progress = future.naming(on_progress)
        try:
            return Call(self.inputs.generate(request, streams=on_progress is not None), future, on_progress)
        except BaseException:
            future.cancel()  # Its session is free again.
            raise

    def _submit(self, call: Call) -> Future[Any]:
        self._loop.submit([call])
        engine = [self]  # It must outlive the call, but a future keeps its callbacks for good.
        call.future.add_done_callback(lambda _: engine.clear())
        return call.future

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        tools: Sequence[Mapping[str, Any]] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        return self.chat_template.render(
            messages, add_generation_prompt, tools=tools, arguments=chat_template_kwargs
        )

    def info(self) -> SystemInfo:
        return replace(self._info, warnings=self._info.warnings + self.inputs.decoding.compiler.warnings)

    def failure(self) -> str | None:
        """For the server: why no call can succeed any more, if that is so. It does not wait."""
        return self._process_failure() if self._stop.alive else SHUT_DOWN

    def stats(self) -> dict[str, int]:
        vision = self.inputs.vision
        return {"encoded_pictures": vision.encoded_pictures if vision else 0} | self._loop.stats()

    def flush_cache(self) -> None:
        """Drop every cached prefix and image that no running request is using."""
        if self.inputs.vision is not None:
            self.inputs.vision.forget()
        self._loop.flush_cache()

    def shutdown(self) -> None:
        """Fail unfinished requests, and free the model and the pool."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
