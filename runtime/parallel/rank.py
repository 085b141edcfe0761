"""One rank's process: loads its shard, and runs the steps that it is sent. The first rank answers."""

import os
import pkgutil
import queue
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from sglang_repro.inputs.devices import choose_device
from sglang_repro.runtime.models.registry import OpenedModel
from sglang_repro.runtime.models.shard import Shard
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.scheduling.schedule_batch import Pending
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
    except Exception as error:
        is_bad_input = isinstance(error, ValueError)
        pipe.send(
            ValueError(str(error)) if is_bad_input else RuntimeError(f"{type(error).__name__}: {error}")
        )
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
    runner, placement = place(model, options, choose_device(options.device), shard)
    pipe.send(placement)

    unanswered: list[tuple[int, Pending]] = []
    while True:
        # A step that is already here is queued on the device before the last one is waited for.
        if unanswered and (inbox.empty() or len(unanswered) > 1):
            number, pending = unanswered.pop(0)
            outputs = pending()
            if shard.is_first:
                pipe.send((number, outputs))
        else:
            number, chunks = inbox.get()
            unanswered.append((number, runner.launch(chunks)))


def _sum_over_ranks(x: Tensor) -> Tensor:
    distributed.all_reduce(x)
    return x


if __name__ == "__main__":
    main()
