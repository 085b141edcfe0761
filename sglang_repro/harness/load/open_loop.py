"""Starts programs whether or not the earlier ones have ended, for as long as a generator gives them."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from sglang_repro.lang.run import ProgramRun
from sglang_repro.protocol import Clock, resolve


def run_open_loop(
    runs: Iterable[tuple[ProgramRun, Callable[[], None]]], clock: Clock, timeout_s: float | None
) -> None:
    """Each run comes with what to call when it has ended. `runs` is read on a thread that may sleep on the
    clock. An interrupt, or the time-out, cancels the unfinished.
    """
    ended: Future[None] = Future()
    running: dict[ProgramRun, Future[None]] = {}

    def execute(run: ProgramRun, on_finish: Callable[[], None]) -> None:
        try:
            run.execute()
            if not ended.done():
                on_finish()
        except BaseException as error:
            resolve(ended, error)
        running.pop(run).set_result(None)

    def dispatch() -> None:
        try:
            for run, on_finish in runs:
                if ended.done():
                    return
                running[run] = Future()
                clock.start([partial(execute, run, on_finish)])
            for finished in list(running.values()):
                clock.wait(finished)
            resolve(ended, None)
        except BaseException as error:
            resolve(ended, error)

    try:
        clock.start([dispatch])
        ended.result(timeout_s)
    except BaseException:
        ended.cancel()
        for run in list(running):
            run.cancel()
        raise
