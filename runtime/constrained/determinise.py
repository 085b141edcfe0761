"""A pattern's deterministic automaton over bytes. It can be exponential, so this runs in a worker."""

from array import array

from outlines_core import Index, Vocabulary

from sglang_repro.inputs.pattern import translate
from sglang_repro.runtime.constrained.worker import TooLarge

MAX_STATES = 4096
END = 256


def determinise(regex: str) -> tuple[bytes, list[bool]]:
    """For each state: 256 targets of 16 bits, with -1 for none; and whether the text may end there."""
    pattern, too_large = translate(regex), TooLarge(f"the regex's automaton has over {MAX_STATES} states")
    if pattern.states > MAX_STATES:
        raise too_large
    vocabulary = Vocabulary(END, {bytes([byte]): [byte] for byte in range(END)})
    try:
        # Without `\z`, `a|ab` would end at `a`. Without a first character, the empty text could not match.
        index = Index(rf"_(?:{pattern.spelling})\z", vocabulary)
    except ValueError as error:
        raise TooLarge(f"the regex's automaton cannot be built: {error}") from None
    transitions = index.get_transitions()
    order = list(dict.fromkeys([transitions[index.get_initial_state()][ord("_")], *sorted(transitions)]))
    if len(order) > MAX_STATES:
        raise too_large
    numbers = {state: number for number, state in enumerate(order)}
    table = array(
        "h", (numbers.get(transitions[state].get(byte), -1) for state in order for byte in range(END))
    )
    return table.tobytes(), [index.is_final_state(state) for state in order]
