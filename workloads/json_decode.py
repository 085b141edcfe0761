"""Five fields from a long page, each by a call of its own under a regex. The calls share the page."""

from collections.abc import Iterator
from itertools import islice

import sglang_repro as sgl
from sglang_repro.harness.data.files import read_json_rows
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.harness.data.workload import Task, Workload, take
from sglang_repro.lang.state import ProgramState
from sglang_repro.workloads.sources.hotpotqa import distinct_passages, load_questions

SIZES = {"small": 2, "paper": 20}
PAGE_CHARACTERS = 11_500  # About 3,000 tokens.
TEXT = '"[A-Za-z0-9 ]{1,24}"'


@sgl.function
def fill_in(s: ProgramState, page: str) -> None:
    s += f"Page:\n{page}\nEnd of page.\n\nIts main subject, as a JSON object:\n{{"
    s += '\n  "name":' + sgl.gen("name", 8, temperature=0, regex=f" {TEXT},")
    s += '\n  "country":' + sgl.gen("country", 8, temperature=0, regex=f" {TEXT},")
    s += '\n  "kind":' + sgl.gen("kind", 8, temperature=0, regex=f" {TEXT},")
    s += '\n  "first year mentioned":' + sgl.gen("year", 8, temperature=0, regex=" [0-9]{1,4},")
    s += '\n  "three keywords":' + sgl.gen(
        "keywords", 24, temperature=0, regex=rf" \[{TEXT}(, {TEXT}){{2}}\]"
    )
    s += "\n}"


def build(data: DataSource, scale: str, size: int | None) -> Workload:
    own = data.optional_file("json_decode", "pages.jsonl")
    if own := own or data.optional_file("json_decode", "questions.jsonl"):  # The paper's name for it.
        pages = [row.text("document") for row in read_json_rows(own)]
    else:
        pages = list(islice(_joined_passages(data), size or SIZES[scale]))
        data.stand_in = "HotpotQA's passages joined into pages, for the paper's city pages"
    tasks = [
        Task(f"page/{number}", fill_in, {"page": page[:PAGE_CHARACTERS]})
        for number, page in enumerate(take(pages, size, SIZES[scale]))
    ]
    return Workload("json_decode", tasks, stand_in=data.stand_in, needs=frozenset(["regex"]))


def _joined_passages(data: DataSource) -> Iterator[str]:
    page = ""
    for passage in distinct_passages(load_questions(data)):
        page += f"{passage.title}\n{passage.text}\n\n"
        if len(page) >= PAGE_CHARACTERS:
            yield page
            page = ""
