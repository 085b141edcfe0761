"""The in-process engine: puts the parts together, and is the language's back end."""

import os
import queue
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from typing import Any, Self

import torch

from sglang_repro.protocol import Clock, GenerateRequest, Generation, ScoreRequest, Scores, SystemInfo
from sglang_repro.runtime.core import EngineCore
from sglang_repro.runtime.generate_api import GenerateArguments, Settings, format_result, parse_arguments
from sglang_repro.runtime.intake import Intake
from sglang_repro.runtime.kernels import choose_kernels
from sglang_repro.runtime.kernels.cpu import release_threads
from sglang_repro.runtime.lockstep import LockstepClock
from sglang_repro.runtime.loop import EngineLoop
from sglang_repro.runtime.models.checkpoint import Checkpoint
from sglang_repro.runtime.models.config import load_config
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.runner import ModelRunner
from sglang_repro.runtime.text.tokenizer import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_POOL_BYTES = 2**30


class Engine:
    """Runs a model in this process. Any thread may call it.

    `model_path` is a Hub name or a folder. The other keywords are the harness's `system.*` settings.
    """

    def __init__(self, model_path: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        options = EngineOptions.from_dict(settings)
        make_scheduler = options.scheduler_factory()
        kernels, warnings = choose_kernels(options.kernels)
        checkpoint = Checkpoint(os.fspath(model_path))
        config = load_config(checkpoint)
        kv_tokens = options.kv_tokens or max(
            config.context_length, DEFAULT_POOL_BYTES // config.kv_bytes_per_token
        )
        self._intake = Intake(Tokenizer(checkpoint), config, kv_tokens)
        model = Llama(config, checkpoint.open_weights(), kernels)
        runner = ModelRunner(model, kv_tokens, tree_attention=options.tree_attention)
        release_threads()

        self.clock = LockstepClock() if options.lockstep else Clock()
        self._loop = EngineLoop(
            EngineCore(partial(make_scheduler, kv_tokens), runner, self.clock), self.clock
        )
        # Also runs at exit, so that the interpreter is not torn down under a forward pass.
        self._stop = weakref.finalize(self, self._loop.stop)
        self._info = SystemInfo(
            version=version("sglang-repro"),
            dtype="float32",
            kernels=kernels.name,
            model={"path": checkpoint.name, "revision": checkpoint.revision},
            details={
                "device": "cpu",
                "instructions": kernels.instructions,
                "threads": torch.get_num_threads(),
                "kv_tokens": kv_tokens,
            },
            warnings=tuple(warnings),
        )

    def generate(
        self,
        prompt: str | Sequence[str] | None = None,
        sampling_params: Settings | Sequence[Settings] | None = None,
        *,
        input_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        image_data: Any = None,
        return_logprob: bool = False,
        logprob_start_len: int | None = None,
        top_logprobs_num: int = 0,
        stream: bool = False,
    ) -> Any:
        """Complete a prompt, or a list of them. Returns a dict, a list of dicts, or an iterator if streaming.

        If any prompt is refused, ValueError is raised and none of this call's prompts runs.
        """
        if image_data is not None:
            raise ValueError("image_data is not implemented: the model takes text only")
        arguments = parse_arguments(
            prompt, sampling_params, input_ids, return_logprob, logprob_start_len, top_logprobs_num
        )
        if stream:
            return self._stream(arguments)
        calls = [self._intake.generate(request) for request in arguments.requests]
        self._loop.submit(calls)
        try:
            results = []
            for request, call in zip(arguments.requests, calls, strict=True):
                self.clock.wait(call.future)
                results.append(format_result(request, call.future.result()))
        finally:
            for call in calls:
                call.future.cancel()
        return results if arguments.is_batch else results[0]

    def _stream(self, arguments: GenerateArguments) -> Iterator[dict[str, Any]]:
        """Checks the input now, starts at the first read, and cancels when it is closed."""
        updates: queue.SimpleQueue[tuple[int, Generation | Future[Generation]]] = queue.SimpleQueue()

        def post(index: int, update: Generation | Future[Generation]) -> None:
            updates.put((index, update))

        requests = arguments.requests
        calls = [self._intake.generate(request, partial(post, i)) for i, request in enumerate(requests)]

        def results() -> Iterator[dict[str, Any]]:
            for index, call in enumerate(calls):
                call.future.add_done_callback(partial(post, index))
            self._loop.submit(calls)
            try:
                unfinished = len(calls)
                while unfinished:
                    index, update = updates.get()
                    if isinstance(update, Future):
                        update, unfinished = update.result(), unfinished - 1
                    result = format_result(requests[index], update)
                    yield result | {"index": index} if arguments.is_batch else result
            finally:
                for call in calls:
                    call.future.cancel()

        return results()

    def submit_generate(
        self, request: GenerateRequest, on_progress: Callable[[Generation], None] | None = None
    ) -> Future[Generation]:
        call = self._intake.generate(request, on_progress)
        self._loop.submit([call])
        return call.future

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        call = self._intake.score(request)
        self._loop.submit([call])
        return call.future

    def info(self) -> SystemInfo:
        return self._info

    def stats(self) -> dict[str, int]:
        return self._loop.ask(EngineCore.stats)

    def flush_cache(self) -> None:
        """Drop every cached prefix that no running request is using."""
        self._loop.ask(EngineCore.flush_cache)

    def shutdown(self) -> None:
        """Fail unfinished requests, and free the model and the pool."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()
