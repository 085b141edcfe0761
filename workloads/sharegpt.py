"""The control, in which nothing is shared: a conversation's first turn, answered at its recorded length."""

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, exactly, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.traffic.layout.synthetic_text import token_estimate
from sglang_repro.workloads.sources.sharegpt import load_exchanges

SIZES = {"small": 12, "paper": 100}
SHORTEST, LONGEST_PROMPT, LONGEST = 4, 1024, 2048


@sgl.function
def reply(s: ProgramState, prompt: str, length: int) -> None:
    s += prompt + sgl.gen("reply", **exactly(length))


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    exchanges = load_exchanges(data)
    lengths = ((prompt, token_estimate(prompt), token_estimate(answer)) for prompt, answer in exchanges)
    fitting = (
        {"prompt": prompt, "length": out}
        for prompt, in_, out in lengths
        if SHORTEST <= in_ <= LONGEST_PROMPT and SHORTEST <= out <= LONGEST - in_
    )
    tasks = [Task(f"conversation/{n}", reply, one) for n, one in enumerate(take(fitting, size, SIZES[scale]))]
    # To a model, a bare question often ends the text. A system that stops there would do no work.
    return Workload("sharegpt", tasks, stand_in=data.stand_in, needs=frozenset(["ignore_eos"]))
