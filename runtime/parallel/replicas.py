"""Data parallelism: sends each call to one of several engines, and to another if that one dies."""

import asyncio
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from sglang_repro.protocol import BackendError, Clock, GenerateRequest, Generation, Span, SystemInfo
from sglang_repro.runtime.core.engine_core import as_fault
from sglang_repro.runtime.core.loop import SHUT_DOWN, Call
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.parallel.cluster import connect, import_ray
from sglang_repro.runtime.parallel.placed import describe_replicas, for_one_replica, make_router, on_replica
from sglang_repro.runtime.parallel.replica_actor import Replica, shifted
from sglang_repro.runtime.profiling.recorder import Demand
from sglang_repro.runtime.requests.request import HintRequest
from sglang_repro.runtime.worker.placement import Placement
from sglang_repro.runtime.worker.threads import default_threads

T = TypeVar("T")

GAUGES = ("kv_tokens", "free_tokens", "evictable_tokens", "running", "waiting")
PLACEMENT_S = 60


class Replicas:
    """Its state belongs to one thread, on whose event loop the calls wait."""

    def __init__(self, make_engine: Callable[..., Any], model: OpenedModel, options: EngineOptions) -> None:
        self._ray, count = import_ray(), options.replicas
        self._actors: list[Any] = []
        self._has_connected = connect(options.ray_address, cpus=max(count, default_threads()))
        try:
            first, *_ = infos = self._start_actors(make_engine, model, options)
            kv_tokens = min(info.details["kv_tokens"] for info in infos)
            self._router = make_router(options, range(count), kv_tokens, Clock())
        except BaseException:
            self._release()
            raise
        self.placement = Placement(
            kv_tokens,
            str(first.dtype),
            model.config.stored_dtype.itemsize,
            first.kernels,
            first.details | describe_replicas(options),
            tuple(warning for info in infos for warning in info.warnings),
        )
        self._counts = Counter({f"calls_on_replica_{number}": 0 for number in range(count)})
        self._counts.update(retried_calls=0, lost_replicas=0)
        self._last_stats: dict[int, dict[str, int]] = {}
        self._lock, self._is_stopped = threading.RLock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="router", daemon=True)
        self._thread.start()
        self._watches = [self._send(self._watch(replica)) for replica in range(count)]

    def submit(self, calls: Sequence[Call]) -> None:
        for call in calls:
            self._begin(call)

    def end_program(self, program: str) -> None:
        async def tell() -> None:
            for replica in self._router.alive:
                self._actors[replica].end_program.remote(program)
            self._router.policy.on_program_end(program)

        with suppress(RuntimeError):  # It has been shut down.
            self._send(tell())

    def stats(self) -> dict[str, int]:
        """Summed. A lost replica keeps the counts that it last gave."""

        async def gather() -> dict[str, int]:
            self._last_stats |= await self._ask_all("stats")
            total = Counter(self._counts)
            for replica, stats in self._last_stats.items():
                is_alive = replica in self._router.alive
                total.update({name: n * (is_alive or name not in GAUGES) for name, n in stats.items()})
            return dict(total)

        return self._send(gather()).result()

    def record_timeline(self, demand: Demand) -> Callable[[], list[Span]]:
        """Each replica counts its own demand. One that dies takes its steps with it."""
        behind_s: dict[int, float] = {}

        async def start() -> None:
            for replica in self._router.alive[:]:  # In turn, so that no answer lies waiting.
                for theirs in (await self._ask_all("start_timeline", [replica])).values():
                    behind_s[replica] = time.perf_counter() - theirs

        def stop() -> list[Span]:
            return [
                replace(
                    one, started_at=one.started_at + by, finished_at=one.finished_at + by, replica=replica
                )
                for replica, spans in self._send(self._ask_all("stop_timeline")).result().items()
                for by in [behind_s[replica]]
                for one in spans
            ]

        self._send(start()).result()
        return stop

    def failure(self) -> str | None:
        return None if self._router.alive else f"all {len(self._actors)} replicas have died"

    def flush_cache(self) -> None:
        async def flush() -> None:
            await self._ask_all("flush_cache")
            self._router.flush()

        self._send(flush()).result()

    def stop(self) -> None:
        async def end() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            self._loop.stop()

        with self._lock:
            self._send(end())
            self._is_stopped = True
        if threading.current_thread() is not self._thread:
            self._thread.join()
            self._loop.close()
        self._release()

    def _start_actors(
        self, make_engine: Callable[..., Any], model: OpenedModel, options: EngineOptions
    ) -> list[SystemInfo]:
        ray, count = self._ray, options.replicas
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        sees_gpus = any("GPU" in node for node in nodes)
        has_gpus = options.device == "cuda" or (options.device == "auto" and sees_gpus)
        kind, each = ("GPU", options.tp) if has_gpus else ("CPU", 1)

        def room(each: int) -> int:
            return sum(int(node.get(kind, 0)) // each for node in nodes)

        if room(each) < count:
            raise ValueError(f"replicas={count} need {each} {kind} each, and Ray has room for {room(each)}")
        while not has_gpus and room(each + 1) >= count:
            each += 1
        cpus, gpus = (1, each) if has_gpus else (each, 0)
        actor = ray.remote(num_cpus=cpus, num_gpus=gpus)(Replica)
        self._actors += [
            actor.options(name=f"sglang-repro-{uuid.uuid4().hex}").remote() for _ in range(count)
        ]
        starts = [one.__ray_ready__.remote() for one in self._actors]
        _, unplaced = ray.wait(starts, num_returns=count, timeout=PLACEMENT_S)
        if unplaced:
            raise ValueError(f"Ray found no free {kind}s for replicas={count} in {PLACEMENT_S} s")
        path, adapters = _absolute(model.checkpoint.name), options.lora_paths or {}
        adapters = {name: _absolute(one) for name, one in adapters.items()}
        options = replace(for_one_replica(options), lora_paths=adapters)
        arguments = make_engine, (path, model.checkpoint.text_config["model_type"], model.cls), options
        try:
            return list(ray.get([one.start.remote(*arguments, cpus) for one in self._actors]))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def _release(self) -> None:
        ray = self._ray
        if not ray.is_initialized():
            return
        others = len(ray.util.list_named_actors()) - len(self._actors)
        for actor in self._actors:
            ray.kill(actor)
        if self._has_connected and others <= 0:  # Else another engine uses it, and it ends with the process.
            ray.shutdown()

    def _send(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_stopped:
                work.close()
                raise RuntimeError(SHUT_DOWN)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _begin(self, call: Call) -> None:
        def settle(task: Future[Any]) -> None:
            if error := RuntimeError(SHUT_DOWN) if task.cancelled() else task.exception():
                call.settle(error=error)
            else:
                call.settle(task.result())

        task = self._send(self._run(call))
        call.future.add_done_callback(lambda _: task.cancel())
        task.add_done_callback(settle)

    async def _run(self, call: Call) -> Any:
        request, first = call.request.source, call.request.sequences[0]
        if isinstance(request, GenerateRequest):  # A second try then draws the same tokens.
            request = replace(request, sampling=replace(request.sampling, seed=first.sampler_state.seed))
        sent: Generation | None = None
        on_progress, errors = call.on_progress, self._ray.exceptions
        while self._router.alive:
            try:
                replica = (routed := self._router.place(first)).replica
            except Exception as error:
                raise as_fault(error)  # noqa: B904 (it names its own cause)
            updates = self._actors[replica].run.remote(request, on_progress is not None)
            try:
                async for reference in updates:
                    update = await reference
                    reply = shifted(update.reply, time.perf_counter())
                    self._router.hear_evictions(replica, update.evicted)
                    self._router.hear_first_token(routed)
                    if on_progress and not reply.finish_reason and _continues(reply, sent):
                        sent = reply
                        on_progress(reply)
                self._router.hear_reply(routed, reply)
            except (errors.RayActorError, errors.RayTaskError) as error:
                if not isinstance(error, errors.RayActorError) and not isinstance(error.cause, BackendError):
                    raise error.cause from None
                self._lose(replica)  # It has died, or one of its ranks has.
                self._counts["retried_calls"] += 1
                continue
            except BaseException:
                self._ray.cancel(updates)
                raise
            finally:
                self._router.finish(routed)
            if not _continues(reply, sent):
                raise BackendError("a replica died in mid-stream, and another wrote a different text")
            self._counts[f"calls_on_replica_{replica}"] += not isinstance(call.request, HintRequest)
            return on_replica(reply, replica)
        raise BackendError(str(self.failure()))

    async def _watch(self, replica: int) -> None:
        """Notices the death of a replica even while it has no calls."""
        with suppress(self._ray.exceptions.RayActorError):
            await self._actors[replica].wait_for_failure.remote()
        self._lose(replica)

    async def _ask_all(self, method: str, among: Sequence[int] = ()) -> dict[int, Any]:
        answers, asked = {}, among or self._router.alive
        for replica, answer in [(n, getattr(self._actors[n], method).remote()) for n in asked]:
            try:
                answers[replica] = await answer
            except self._ray.exceptions.RayActorError:
                self._lose(replica)
        return answers

    def _lose(self, replica: int) -> None:
        if replica in self._router.alive:
            self._router.lose(replica)
            self._counts["lost_replicas"] += 1


def _continues(reply: Generation, sent: Generation | None) -> bool:
    """A second try starts from nothing, and is passed on once it has caught up."""
    return sent is None or (
        reply.text.startswith(sent.text) and (reply.reasoning or "").startswith(sent.reasoning or "")
    )


def _absolute(name: str) -> str:
    """A replica has another working folder. A name on the Hub stays."""
    return str(folder.resolve() if (folder := Path(name).expanduser()).is_dir() else name)
