"""Compares the two ways to tokenise forced text: `python -m sglang_repro.runtime.benchmarks.constraints`.

Where the model would keep to a pattern unasked, the pattern should not change its answer. This counts how
often that holds, and the forward passes that each way takes.
"""

import re
from itertools import product

from rich.console import Console
from rich.table import Table

from sglang_repro.runtime.engine import Engine

EXAMPLES = [("Italy", "Rome", "Italian"), ("Japan", "Tokyo", "Japanese"), ("Peru", "Lima", "Spanish")]
LANDS = "France Spain Germany Greece Poland Egypt Kenya Brazil Cuba Norway Sweden China Iran Chile Austria"
# Each is cut at `|`: the prompt ends there, and the pattern is the rest.
LAYOUTS = {
    "JSON": '{{"land": "{}",| "capital": "{}", "language": "{}"}}\n',
    "lines": "Country: {}|\nCapital: {}\nLanguage: {}\n",
    "prose": "The capital of {}| is {}, where people speak {}.\n",
}
WORD = "[A-Z][a-z]+"


def main() -> None:
    table = Table("layout", "jump_tokens", "answers unchanged", "forward passes")
    for (name, layout), way in product(LAYOUTS.items(), ("append", "retokenize")):
        shots = "".join(layout.replace("|", "").format(*example) for example in EXAMPLES)
        opening, rest = layout.split("|")
        regex = WORD.join(map(re.escape, rest.format("\0", "\0").split("\0")))
        kept = compared = passes = 0
        with Engine(jump_tokens=way) as engine:
            for land in LANDS.split():
                prompt, greedy = shots + opening.format(land), {"temperature": 0, "max_new_tokens": 24}
                if unasked := re.match(regex, engine.generate(prompt, greedy)["text"]):
                    before = engine.stats()["forward_passes"]
                    kept += engine.generate(prompt, greedy | {"regex": regex})["text"] == unasked[0]
                    compared += 1
                    passes += engine.stats()["forward_passes"] - before
        table.add_row(name, way, f"{kept} of {compared}", str(passes))
    Console().print(table)


if __name__ == "__main__":
    main()
