"""How often splicing changes answers: `python -m sglang_repro.harness.splice_benchmark DATA_DIR`.

The default model mostly writes two line ends where `llm_judge` asks for a mark, and so would agree under
any error. Here the same remarks are joined in both ways, and then asked for a number and for a summary.
"""

import sys
from collections import Counter

from hydra.utils import get_object

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.lang.state import ProgramState

# Named, as the harness names any workload.
llm_judge = get_object("sglang_repro.workloads.llm_judge")
HEADINGS = [f"\n\n{name} ({question}?):" for name, question in llm_judge.CRITERIA.items()]


@sgl.function
def ask_again(s: ProgramState, text: str, remarks: list[str], splice_kv: bool) -> None:
    s += text[: text.index(HEADINGS[0])]
    forks = s.fork(len(HEADINGS))
    for fork, heading, remark in zip(forks, HEADINGS, remarks, strict=True):
        fork += heading + remark
    forks.join("concate_and_append", splice_kv=splice_kv)
    mark, summary = questions = s.fork(2)
    mark += "\n\nMark out of ten:" + sgl.gen("mark", regex=" ([1-9]|10)")
    summary += "\n\nIn short, the article" + sgl.gen("summary", max_tokens=8)
    questions.join()


def main(data_dir: str) -> None:
    tasks = llm_judge.build(DataSource(data_dir), "small", 25).tasks
    with sgl.Engine(kv_tokens=60_000, lockstep=True) as engine:
        settings = {"backend": engine, "temperature": 0}
        judged = llm_judge.judge.run_batch([task.arguments for task in tasks], **settings)
        given = [{"text": state.text(), "remarks": state["remarks"]} for state in judged]
        exact, spliced = (ask_again.bind(splice_kv=way).run_batch(given, **settings) for way in (False, True))
        print(engine.stats()["spliced_tokens"], "tokens were spliced")
    for name in ("mark", "summary"):
        before, after = ([state[name][0] for state in states] for states in (exact, spliced))
        changed = sum(one != other for one, other in zip(before, after, strict=True))
        print(f"{name}: {changed} of {len(before)} changed; the exact ones are {dict(Counter(before))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
