"""Tensor parallelism, as the scheduler sees it: one runner, which hands each step to a process a device."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch

from sglang_repro.inputs.devices import CPU
from sglang_repro.protocol import BackendError
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.schedule_batch import BatchOutput, Chunk, Pending, SamplerInput
from sglang_repro.runtime.worker.placement import Placement
from sglang_repro.runtime.worker.threads import default_threads

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class Ranks:
    """This process computes nothing, so it sees a rank die even while the others hang in a collective."""

    def __init__(self, model: OpenedModel, options: EngineOptions, device: torch.device) -> None:
        count = options.tp
        Shard.of(model.config, ranks=count)  # Refuses too many.
        if device != CPU and count > torch.cuda.device_count():
            raise ValueError(f"tp={count} needs as many GPUs, and there are {torch.cuda.device_count()}")
        class_path = f"{model.cls.__module__}:{model.cls.__qualname__}"
        if class_path.startswith("__main__:") or "<locals>" in class_path:
            raise ValueError(
                f"tp={count} needs a model class that other processes can import, not {class_path}"
            )
        model.checkpoint.weight_files()  # Fetched once, not by each rank.
        self._folder = tempfile.TemporaryDirectory(prefix="sglang-repro-")
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._failure: str | None = None
        self.counts: dict[str, int] = {}
        # A user's policies stay with the scheduler, and need not be picklable.
        settings = replace(options, schedule="lpm", eviction="lru", checkpoints="auto", router="prefix")
        settings = replace(settings, schedule_params=None, eviction_params=None, router_params=None)
        settings = replace(settings, on_evict=None, device=device.type)
        try:
            for rank in range(count):
                self._spawn(threads=max(1, default_threads() // count))
                self._pipes[rank].send(
                    (model.checkpoint.name, class_path, settings, rank, Path(self._folder.name, "store"))
                )
            placements: list[Placement] = self._gather()
            details = placements[0].details | {"tp": count}
            if device != CPU and options.cuda_graphs and all(one.kernels == "triton" for one in placements):
                self._send("capture", None, self._pipes)
                self._gather()
                details["cuda_graphs"] = True
        except BaseException:
            self.stop()
            raise
        self.placement = replace(
            placements[0],
            kv_tokens=min(one.kv_tokens for one in placements),
            details=details,
            warnings=tuple(dict.fromkeys(warning for one in placements for warning in one.warnings)),
        )

    def launch(self, chunks: Sequence[Chunk]) -> Pending:
        self.forward(chunks)
        return self.sample([chunk.sampler_inputs for chunk in chunks])

    def forward(self, chunks: Sequence[Chunk]) -> None:
        self._send("forward", [_to_send(chunk, is_first=True) for chunk in chunks], self._pipes[:1])
        self._send("forward", [_to_send(chunk, is_first=False) for chunk in chunks], self._pipes[1:])

    def sample(self, inputs: Sequence[list[SamplerInput]]) -> Pending:
        self._send("sample", inputs, self._pipes[:1])

        def outputs() -> BatchOutput:
            self._send("wait", None, self._pipes[:1])  # Only now, so that it queues the next step first.
            sampled, self.counts = self._receive()[1]
            return list(sampled)

        return outputs

    def failure(self) -> str | None:
        """Any thread may ask, so a rank that dies between two steps is noticed too."""
        return self._failure or self._death()

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()

    def _spawn(self, threads: int) -> None:
        ours, theirs = Pipe()
        private = {
            "OMP_NUM_THREADS": str(threads),
            "PYTHONPATH": os.pathsep.join(sys.path),  # Where a user's model class was found.
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "NCCL_SOCKET_IFNAME": LOOPBACK,
        }
        command = [sys.executable, "-m", f"{__package__}.rank_process", str(theirs.fileno())]
        with theirs:
            # A session of its own: Ctrl-C is for the engine, which then ends its ranks.
            self._processes.append(
                subprocess.Popen(
                    command, env=os.environ | private, pass_fds=[theirs.fileno()], start_new_session=True
                )
            )
        self._pipes.append(ours)

    def _send(self, command: str, argument: object, pipes: list[Connection]) -> None:
        if self._failure is not None:
            raise BackendError(self._failure)
        message = pickle.dumps((command, argument))
        for pipe in pipes:
            try:
                pipe.send_bytes(message)
            except OSError:
                self._fail(self._pipes.index(pipe))

    def _gather(self) -> list[Any]:
        """Each rank's answer. Read as they come, since a failed rank may leave the others hanging."""
        return [answer for _, answer in sorted(self._receive(is_starting=True) for _ in self._pipes)]

    def _receive(self, *, is_starting: bool = False) -> tuple[int, Any]:
        """Who spoke, and what. During steps the other ranks speak only to report a failure, or by dying."""
        while not (ready := wait(self._pipes, timeout=1)):
            for number, process in enumerate(self._processes):
                if process.poll() is not None and not self._pipes[number].poll():
                    self._fail(number)
        speaker = max(number for number, pipe in enumerate(self._pipes) if pipe in ready)
        try:
            message = self._pipes[speaker].recv()
        except (EOFError, OSError):
            self._fail(speaker)
        if is_starting and isinstance(message, ValueError):  # A setting is refused.
            raise message
        if isinstance(message, Exception):  # That rank answers no more.
            self._fail(speaker, message)
        return speaker, message

    def _fail(self, rank: int, error: Exception | None = None) -> NoReturn:
        """A rank that lost its peer reports an error too, so one that has died is blamed first."""
        if error is None:
            self._processes[rank].wait()
        self._failure = self._death() or self._blame(rank, f"failed: {error}")
        self.stop()
        raise BackendError(self._failure)

    def _death(self) -> str | None:
        for rank, process in enumerate(self._processes):
            if (code := process.poll()) is not None:
                cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                return self._blame(rank, cause)
        return None

    def _blame(self, rank: int, cause: str) -> str:
        return f"rank {rank} of tp={len(self._processes)} {cause}; the engine cannot go on"


def _to_send(chunk: Chunk, *, is_first: bool) -> Chunk:
    """The chunk with only its changed slots, and only the images it needs, since sending encodes them."""
    images = [one for one in chunk.images if is_first and one.rows_in(chunk.tokens)]
    return replace(chunk, slots=chunk.slots[chunk.unchanged :], images=images)
