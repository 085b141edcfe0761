"""Disaggregated prefill: one replica computes a prompt, and its KV crosses a link to another that decodes.

That one computes the prompt's last token again, which gives the first token of the output.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sglang_repro.protocol import Clock, Generation, Service, Span
from sglang_repro.runtime.core.loop import Call, Executor
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.parallel.placed import describe_replicas, make_router
from sglang_repro.runtime.profiling.recorder import Demand
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.sequence import TokenSequence
from sglang_repro.runtime.simulation.replicas import SimulatedReplicas, Start

DEFAULT_KV_LINK = 25e9  # 200 Gb/s.
KvBytes = Callable[[int, int], float]
"""The bytes of KV that one sequence holds between two positions."""


def start_replicas(
    options: EngineOptions, start: Start, clock: Clock, kv_tokens: int, kv_bytes: KvBytes
) -> tuple[Executor, dict[str, Any]]:
    """Returns the executor, and the details of the replicas for a result."""
    details = describe_replicas(options)
    if not options.prefill_replicas:
        if options.kv_link is not None:
            raise ValueError("kv_link goes with prefill_replicas, which is 0")
        router = make_router(options, range(options.replicas), kv_tokens, clock)
        return SimulatedReplicas(router, options, start), details
    if options.prefill_replicas >= options.replicas:
        raise ValueError(
            f"prefill_replicas must be below replicas={options.replicas}, so that one is left to decode"
        )
    executor = Disaggregated(options, start, clock, kv_tokens, kv_bytes)
    return executor, details | {"prefill_replicas": options.prefill_replicas, "kv_link": executor.bytes_per_s}


@dataclass(frozen=True)
class Prefilled:
    cached_tokens: int
    service: Service


class PrefillRequest(Request[Prefilled]):
    def __init__(self, whole: TokenSequence) -> None:
        super().__init__([prompt := TokenSequence(whole.tokens)])
        prompt.belong_to(whole.origin)
        prompt.images = whole.images

    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        return chunk.end == len(sequence.tokens)

    def reply(self) -> Prefilled:
        return Prefilled(self.sequences[0].cached_tokens, self.service())


class Disaggregated:
    """The first replicas prefill. They also run whole the calls that have nothing to decode."""

    def __init__(
        self, options: EngineOptions, start: Start, clock: Clock, kv_tokens: int, kv_bytes: KvBytes
    ) -> None:
        self._clock, self._kv_bytes, self.bytes_per_s = clock, kv_bytes, options.kv_link or DEFAULT_KV_LINK
        self._busy_until: defaultdict[int, float] = defaultdict(float)
        self._received: dict[TokenSequence, range] = {}
        """The positions that came over the link, for each sequence that has yet to take them in."""
        self._transferred = self._taken_in = 0
        numbers, first = range(options.replicas), options.prefill_replicas
        # Taking in KV is no work, so no budget holds it back.
        decoding = replace(options, router="kv_cost", router_params=None, step_tokens=sys.maxsize)
        self._prefill = SimulatedReplicas(
            make_router(options, numbers[:first], kv_tokens, clock), options, start
        )
        router = make_router(decoding, numbers[first:], kv_tokens, clock)
        self._decode = SimulatedReplicas(router, decoding, start, self._without_received)
        self._sides = self._prefill, self._decode

    def submit(self, calls: Sequence[Call]) -> None:
        self._prefill.submit([self._first_half(call) for call in calls])

    def end_program(self, program: str) -> None:
        for side in self._sides:
            side.end_program(program)

    def stats(self) -> dict[str, int]:
        total = Counter(self._prefill.stats())
        total.update(self._decode.stats())
        total.subtract(dict.fromkeys(("computed_tokens", "prefill_tokens"), self._taken_in))
        return {**total, "transferred_tokens": self._transferred}

    def record_timeline(self, demand: Demand) -> Callable[[], list[Span]]:
        prefill, decode = (side.record_timeline(demand) for side in self._sides)
        return lambda: prefill() + list(map(_as_received, decode()))

    def flush_cache(self) -> None:
        for side in self._sides:
            side.flush_cache()

    def stop(self) -> None:
        for side in self._sides:
            side.stop()

    def _first_half(self, call: Call) -> Call:
        if (sequence := call.request.sequences[0]).outputs_left <= 1:
            return call
        return Call(PrefillRequest(sequence), _step_of(call, partial(self._transfer, call)))

    def _transfer(self, call: Call, prefilled: Prefilled) -> None:
        """Only what the receiver lacks is sent. A replica's link carries one prompt's KV at a time."""
        sequence, now = call.request.sequences[0], self._clock.now()
        decoded = _step_of(call, partial(self._reply, call, prefilled, now))
        if not (placed := self._decode.place(call._replace(future=decoded))):
            return
        receiver, second_half = placed
        lacking = range(self._decode.cores[receiver].cached_length(sequence), sequence.reusable)
        self._received[sequence], self._transferred = lacking, self._transferred + len(lacking)
        decoded.add_done_callback(lambda _: self._received.pop(sequence, None))
        ends = prefilled.service.replica, receiver
        arrives_at = max(now, *(self._busy_until[end] for end in ends))
        arrives_at += self._kv_bytes(lacking.start, lacking.stop) / self.bytes_per_s
        self._busy_until.update(dict.fromkeys(ends, arrives_at))
        arrival = self._clock.after(arrives_at - now)
        arrival.add_done_callback(lambda _: self._deliver(receiver, second_half))

    def _deliver(self, receiver: int, call: Call) -> None:
        try:
            self._decode.send(receiver, [call])
        except RuntimeError as error:  # It was shut down meanwhile.
            call.settle(error=error)

    def _without_received(self, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        """What the receiver has evicted since it was asked, or loses to a preemption, it computes itself."""
        if not self._received:
            return chunks
        by_slots = {id(sequence.slots): sequence for sequence in self._received}
        return [self._rest_of(chunk, by_slots.get(id(chunk.slots))) for chunk in chunks]

    def _rest_of(self, chunk: Chunk, sequence: TokenSequence | None) -> Chunk:
        if sequence is None:
            return chunk
        received = self._received[sequence]
        if chunk.end >= received.stop:
            del self._received[sequence]
        free = min(chunk.end, received.stop) - max(chunk.start, received.start)
        free = max(0, min(free, len(chunk.tokens) - 1))
        self._taken_in += free
        return replace(chunk, tokens=chunk.tokens[free:], start=chunk.start + free)

    def _reply(self, call: Call, prefilled: Prefilled, prefilled_at: float, reply: Generation) -> None:
        before, after = prefilled.service, reply.service
        assert after is not None
        admitted_at, *preemptions = after.changes
        service = Service(
            before.queued_at,
            (*before.changes, *preemptions),
            after.replica,
            before.replica,
            (prefilled_at, admitted_at),
        )
        usage = replace(reply.usage, cached_tokens=prefilled.cached_tokens)
        call.settle(replace(reply, usage=usage, service=service))


def _step_of(call: Call, then: Callable[[Any], None]) -> Future[Any]:
    """A future for a part of the call. It is cancelled with the call, and its failure is the call's."""

    def go_on(done: Future[Any]) -> None:
        try:
            then(done.result())
        except Exception as error:
            call.settle(error=error)

    (step := Future[Any]()).add_done_callback(go_on)
    call.future.add_done_callback(lambda _: step.cancel())
    return step


def _as_received(span: Span) -> Span:
    if not (counters := span.counters):
        return span
    return replace(
        span, counters={**counters, "prefill_tokens": 0, "received_tokens": counters["prefill_tokens"]}
    )
