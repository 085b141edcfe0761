"""One rank's process: loads its shard, and runs the steps that it is sent. The first rank answers."""

import os
import pkgutil
import queue
import sys
import threading
from array import array
from collections import defaultdict
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from sglang_repro.inputs.devices import choose_device
from sglang_repro.runtime.cache.pool import slot_array
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.worker.cuda_graphs import cuda_capture
from sglang_repro.runtime.worker.model_runner import ModelRunner
from sglang_repro.runtime.worker.placement import place


def main() -> None:
    pipe = Connection(int(sys.argv[1]))
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pipe.recv())
        finally:
            os._exit(0)  # The engine has gone, and the main thread may be stuck in a collective.

    listener = threading.Thread(target=listen)
    listener.start()
    try:
        _serve(pipe, inbox, *inbox.get())
    except ValueError as error:
        pipe.send(ValueError(str(error)))
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))
    listener.join()


def _serve(
    pipe: Connection,
    inbox: queue.SimpleQueue[Any],
    path: str,
    class_path: str,
    options: EngineOptions,
    rank: int,
    store: Path,
) -> None:
    if options.device == "cuda":
        torch.cuda.set_device(rank)
    # The ranks meet through a file, so that nothing listens but the collectives, on loopback.
    backend = "nccl" if options.device == "cuda" else "gloo"
    distributed.init_process_group(backend, store.as_uri(), rank=rank, world_size=options.tp)
    model = OpenedModel(path, options.random_weights, options.shape, pkgutil.resolve_name(class_path))
    shard = Shard.of(model.config, rank, options.tp, _sum_over_ranks)
    # Capturing runs collectives, so it waits until the engine knows that every rank will take part.
    runner, placement = place(
        model, replace(options, cuda_graphs=False), choose_device(options.device), shard
    )
    pipe.send(placement)

    slots: defaultdict[int | None, array[int]] = defaultdict(slot_array)
    while True:
        match inbox.get():
            case "capture", _:
                _capture_graphs(runner)
                pipe.send(None)
            case "forward", chunks:
                for chunk in chunks:  # It came with only the slots that have changed.
                    slots[chunk.table_row][chunk.unchanged :] = chunk.slots
                    chunk.slots = slots[chunk.table_row]
                runner.forward(chunks)
            case "sample", inputs:
                pending = runner.sample(inputs)
            case "wait", _:
                pipe.send((pending(), runner.counts))


def _capture_graphs(runner: ModelRunner) -> None:
    """A rank cannot go on without them, as a lone engine does: the others would wait for it."""
    try:
        runner.capture_graphs(cuda_capture())
    except RuntimeError as error:
        raise ValueError(f"a rank could not capture CUDA graphs; set cuda_graphs=false ({error})") from error


def _sum_over_ranks(x: Tensor) -> Tensor:
    distributed.all_reduce(x)
    return x


if __name__ == "__main__":
    main()
