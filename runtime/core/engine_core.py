"""The engine without its thread: add requests, step, and take their outputs."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

from sglang_repro.protocol import Clock, Unsupported
from sglang_repro.runtime.profiling.recorder import Recorder
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.scheduling.schedule_batch import BatchOutput, Chunk, Runner, SamplerOutput
from sglang_repro.runtime.scheduling.scheduler import ScheduleBatch, Scheduler
from sglang_repro.runtime.scheduling.sequence import TokenSequence

NOT_FINITE = "the model's logits are not finite; its weights may be damaged, or overflow in float16"


def as_fault(error: BaseException) -> Exception:
    """A ValueError would blame the caller's input, and a SystemExit would end the caller."""
    if isinstance(error, Exception) and not isinstance(error, ValueError):
        return error
    fault = RuntimeError(f"the engine failed with {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault


class RequestOutput(NamedTuple):
    request: Request[Any]
    is_finished: bool
    reply: Any = None
    """The whole reply so far, not just what is new."""
    error: Exception | None = None


class EngineCore:
    """For one thread. If a method raises, the cache may name KV that was never computed: `reset` it."""

    def __init__(self, make_scheduler: Callable[[], Scheduler], runner: Runner, clock: Clock) -> None:
        self._make_scheduler = make_scheduler
        self._scheduler = make_scheduler()
        self._runner = runner
        self._clock = clock
        self._requests: dict[TokenSequence, Request[Any]] = {}
        self._refused: list[RequestOutput] = []
        self._failure: BaseException | None = None
        self.recorder = Recorder(clock)

    @property
    def is_idle(self) -> bool:
        return not (self._requests or self._refused)

    def add_request(self, request: Request[Any]) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        try:
            if request.compiling and isinstance(refusal := request.compiling.exception(), ValueError):
                self._refused.append(RequestOutput(request, True, error=refusal))
                return
            request.start(self._scheduler)
            for sequence in request.sequences:
                self._scheduler.add(sequence)
                self._requests[sequence] = request
        except BaseException as error:  # A panic in a constraint's Rust is no Exception.
            self._refused.append(self._fail(request, error))

    def step(self) -> list[RequestOutput]:
        """One forward pass. A request gives an output when it ends, and with each token if it streams."""
        with self.recorder.span("plan"):
            batch = self._schedule()
        sampled: BatchOutput = []
        if chunks := list(batch.values()):
            with self.recorder.span("model", chunks):
                sampled = self._runner.launch(chunks)()
        with self.recorder.span("absorb"):
            return self._process_outputs(batch, sampled)

    def abort(self, request: Request[Any]) -> None:
        """What it has computed stays cached."""
        for sequence in request.sequences:
            if sequence in self._requests:
                self._retire(sequence)

    def end_program(self, program: str) -> None:
        try:
            self._scheduler.policies.tell("on_program_end", program)
        except BaseException as error:  # Its program is gone, so the next one to run hears of it.
            self._failure = error

    def reset(self) -> None:
        """Drop every request and the whole cache."""
        counts, self._scheduler = self._scheduler.counts, self._make_scheduler()
        self._scheduler.counts, self._requests, self._refused = counts, {}, []

    def flush_cache(self) -> None:
        self._scheduler.flush()

    def cached_length(self, sequence: TokenSequence) -> int:
        return self._scheduler.cached_length(sequence)

    def stats(self) -> dict[str, int]:
        index, counts = self._scheduler.index, asdict(self._scheduler.counts)
        if self._scheduler.host is None:
            del counts["host_cached_tokens"]
        if self._scheduler.resumption is None:
            del counts["uncheckpointed_tokens"]
        free = index.pool.free_tokens // index.pool.token_slots
        return {
            "kv_tokens": index.pool.capacity // index.pool.token_slots,
            "free_tokens": free,
            "evictable_tokens": index.available_tokens - free,
            "running": len(self._scheduler.running),
            "waiting": len(self._scheduler.waiting),
            **counts,
            **self._runner.counts,
        }

    def _schedule(self) -> ScheduleBatch:
        return self._scheduler.schedule()

    def _process_outputs(self, batch: ScheduleBatch, sampled: BatchOutput) -> list[RequestOutput]:
        now, outputs, self._refused = self._clock.now(), self._refused, []
        not_finite = []
        for (sequence, chunk), own in zip(batch.items(), sampled, strict=True):
            if sequence not in self._requests:
                continue
            if not all(one.is_finite for one in own):
                not_finite.append(sequence)
            elif output := self._process_output(sequence, chunk, own, now):
                outputs.append(output)
        for sequence in not_finite:  # Last, since the others have now proven what they share with it.
            if (request := self._requests.get(sequence)) and not self._try_again(sequence, batch[sequence]):
                outputs.append(self._fail(request, RuntimeError(NOT_FINITE)))
        return outputs

    def _process_output(
        self, sequence: TokenSequence, chunk: Chunk, own: list[SamplerOutput], now: float
    ) -> RequestOutput | None:
        request, node = self._requests[sequence], sequence.node
        if own and node and not node.is_proven:
            finite_up_to = chunk.sampler_inputs[len(own) - 1].position + 1
            if node.depth <= finite_up_to:
                self._scheduler.index.prove(node)
        try:
            has_ended = request.process_output(sequence, chunk, own, now)
            is_last = has_ended and all(
                one is sequence or one not in self._requests for one in request.sequences
            )
            has_news = is_last or (request.streams and own and own[-1].token is not None)
            output = RequestOutput(request, is_last, request.reply()) if has_news else None
        except BaseException as error:
            return self._fail(request, error)
        if has_ended:
            self._retire(sequence)
        if sequence.policy_error:
            self.abort(request)
            return RequestOutput(request, True, error=as_fault(sequence.policy_error))
        return output

    def _try_again(self, sequence: TokenSequence, chunk: Chunk) -> bool:
        sequence.sampler_state.put_back(chunk.sampler_inputs)
        return self._scheduler.distrust(sequence)

    def _fail(self, request: Request[Any], error: BaseException) -> RequestOutput:
        """Fails this request alone. Only a bad constraint or stop is the caller's fault; the rest is ours."""
        if isinstance(error, KeyboardInterrupt):
            raise error
        self.abort(request)
        if isinstance(error, Unsupported):
            return RequestOutput(request, True, error=error)
        logging.getLogger(__name__).error("A request failed.", exc_info=error)
        return RequestOutput(request, True, error=as_fault(error))

    def _retire(self, sequence: TokenSequence) -> None:
        self._scheduler.remove(sequence)
        del self._requests[sequence]
