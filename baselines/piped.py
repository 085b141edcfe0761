"""A baseline that is a Python library: a worker script runs it, and calls go to that over pipes."""

import itertools
import os
import queue
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import sglang_repro
from sglang_repro.baselines.base import Baseline, Model
from sglang_repro.baselines.process import Child
from sglang_repro.baselines.workers.link import CANCEL, FLUSH, HINT, READY
from sglang_repro.protocol import (
    BackendError,
    GenerateRequest,
    Generation,
    OnProgress,
    ScoreRequest,
    Scores,
    resolve,
)

POLL_S = 0.5


class PipedBaseline(Baseline):
    def start(
        self,
        worker: str,
        python: Path,
        model: Model,
        timeout: float,
        settings: Mapping[str, Any],
        environment: Mapping[str, str] | None = None,
        **details: Any,
    ) -> None:
        """It counts as hung if calls wait for `timeout` seconds and none is answered."""
        self.model, self._timeout = model, timeout
        (theirs_in, self._out), (self._in, theirs_out) = Pipe(duplex=False), Pipe(duplex=False)
        with theirs_in, theirs_out:
            pipes, package = [theirs_in.fileno(), theirs_out.fileno()], Path(sglang_repro.__file__).parent
            script = package / "baselines" / "workers"
            command = [python, "-I", script, worker, *map(str, pipes), package]
            # vLLM, SGLang and FlashInfer compile as they run, with the `ninja` beside their Python.
            path = {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
            self.child = Child(command, environment=path | dict(environment or {}), pass_fds=pipes)
        self._numbers = itertools.count()
        started: Future[Any] = Future()
        self._pending: dict[int | str, Future[Any]] = {READY: started}
        self._lock = threading.Lock()
        self._failure: str | None = None
        self._heard_at = time.monotonic()
        # Sending has a thread of its own, so that a full pipe never holds up the reading.
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox.put(dict(settings))
        for work in (self._send_all, self._receive_all):
            threading.Thread(target=work, name="baseline", daemon=True).start()
        try:
            version, dtype, reported = started.result()
        except BaseException:
            self.shutdown()
            raise
        self.describe(version, dtype, **details, **reported)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        self.require_able(request)
        if isinstance(request.prompt, str):
            text, adds = self.for_worker(request.prompt, request.add_special_tokens)
            request = replace(request, prompt=text, add_special_tokens=adds, messages=())
        return self._submit(request)

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        self.require_able_to_score(request)
        text, adds = self.for_worker(request.context, request.add_special_tokens)
        return self._submit(replace(request, context=text, add_special_tokens=adds, messages=()))

    def send_hint(self, prefix: str, add_special_tokens: bool) -> Future[None]:
        """For the workers that take one."""
        self.require_fitting(prefix)
        return self._submit((HINT, self.model.tokenizer.encode(prefix, add_special_tokens)))

    def for_worker(self, text: str, add_special_tokens: bool) -> tuple[str, bool]:
        """The text, and whether the worker is to add special tokens. One that has its BOS gets no second."""
        return text, add_special_tokens and self.model.tokenizer.without_bos(text) == text

    def flush_cache(self) -> None:
        self._submit(FLUSH).result()

    def shutdown(self) -> None:
        self._fail("the baseline has been shut down")

    def _submit(self, content: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._failure is not None:
                raise BackendError(self._failure)
            if not self._pending:
                self._heard_at = time.monotonic()
            self._pending[number := next(self._numbers)] = future
        self._outbox.put((number, content))
        future.add_done_callback(lambda _: self._forget(number) if future.cancelled() else None)
        return future

    def _forget(self, number: int) -> None:
        self._pending.pop(number, None)
        self._outbox.put((number, CANCEL))

    def _send_all(self) -> None:
        with self._out, suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._out.send(message)

    def _receive_all(self) -> None:
        with self._in, suppress(EOFError, OSError):
            while self.child.wait(timeout=0) is None:
                if self._in.poll(POLL_S):
                    number, content = self._in.recv()
                    self._heard_at = time.monotonic()
                    if future := self._pending.pop(number, None):
                        resolve(future, content)
                elif self._pending and time.monotonic() - self._heard_at > self._timeout:
                    self._fail(f"the baseline answered nothing for {self._timeout:g} s (system.timeout)")
        self.child.wait(timeout=2)
        self._fail(f"the baseline's process ended: {self.child.last_words()}")

    def _fail(self, reason: str) -> None:
        with self._lock:
            self._failure = self._failure or reason
            pending, self._pending = self._pending, {}
            self.child.kill()
        self._outbox.put(None)
        for future in list(pending.values()):
            resolve(future, BackendError(self._failure, log=self.child.log()))
