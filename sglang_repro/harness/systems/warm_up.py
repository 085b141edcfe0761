"""Runs a system's code paths once before it is timed, on text that no workload has."""

from PIL import Image

from sglang_repro.harness.data.workload import exactly
from sglang_repro.lang.interpreter import Environment
from sglang_repro.lang.primitives import assistant, gen, image, select, user
from sglang_repro.lang.program import function
from sglang_repro.lang.run import run_all
from sglang_repro.lang.state import ProgramState
from sglang_repro.protocol import System

PROGRAMS = 4


@function
def _warm_up(s: ProgramState, number: int, needs: frozenset[str]) -> None:
    if "images" in needs:
        s += user(image(Image.new("RGB", (64, 48), "teal")) + f"Is this number {number}?")
        s += assistant(gen(**exactly(4)))
        return
    s += "Counting upwards: " + ", ".join(map(str, range(32))) + f". Then comes {number}"
    s += gen(**exactly(4))
    if "regex" in needs:  # Before the select, which not every server can do.
        s += gen(max_tokens=8, temperature=0, regex=r", like [0-9]\.")
    s += "\nThat number is" + select(choices=[" an odd one", " an even one"])


def warm_up(backend: System, concurrency: int, needs: frozenset[str], timeout_s: float | None) -> bool:
    """Returns whether it ended in time. A failure shows in the repeats, if it matters."""
    runs = [_warm_up.prepare([number, needs], {}, Environment(backend)) for number in range(PROGRAMS)]
    try:
        run_all(runs, backend.clock, concurrency, lambda _: None, (), timeout_s)
    except TimeoutError:
        return False
    return True
