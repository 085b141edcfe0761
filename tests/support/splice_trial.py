"""How often splicing changes `llm_judge`'s answers: `python -m tests.support.splice_trial DATA_DIR`.

The default model mostly writes two line ends where the workload asks for a mark, and so would agree under
any error. Here the same remarks are joined in both ways, and then asked for a number and for a summary.
"""

import sys
from collections import Counter

import sglang_repro as sgl
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.workloads import llm_judge

HEADINGS = [f"\n\n{name} ({question}?):" for name, question in llm_judge.CRITERIA.items()]


@sgl.function
def ask_again(s, text, remarks, splice_kv):
    s += text[: text.index(HEADINGS[0])]
    forks = s.fork(len(HEADINGS))
    for fork, heading, remark in zip(forks, HEADINGS, remarks, strict=True):
        fork += heading + remark
    forks.join("concate_and_append", splice_kv=splice_kv)
    mark, summary = questions = s.fork(2)
    mark += "\n\nMark out of ten:" + sgl.gen("mark", regex=" ([1-9]|10)")
    summary += "\n\nIn short, the article" + sgl.gen("summary", max_tokens=8)
    questions.join()


def main(data_dir):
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
