"""A script: reads a pattern, and writes its deterministic automaton over bytes as JSON.

A short pattern can have an exponential automaton, and the library cannot be interrupted. So it gets a process
of its own, which the system ends when its CPU time is up.
"""

import json
import resource
import sys

from outlines_core import Index, Vocabulary

CPU_SECONDS = 1
END = 256


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Without `\z`, `a|ab` would end at `a`. Without a first character, the empty text could not match.
    pattern = rf"_(?:{sys.stdin.read()})\z"
    index = Index(pattern, Vocabulary(END, {bytes([byte]): [byte] for byte in range(END)}))
    transitions = index.get_transitions()
    order = list(dict.fromkeys([transitions[index.get_initial_state()][ord("_")], *sorted(transitions)]))
    numbers = {state: number for number, state in enumerate(order)}
    rows = [[numbers.get(transitions[state].get(byte), -1) for byte in range(END)] for state in order]
    json.dump({"rows": rows, "accepting": [index.is_final_state(state) for state in order]}, sys.stdout)


if __name__ == "__main__":
    main()
