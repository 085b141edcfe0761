"""The two built-in rules for checkpoints, and the class that any rule inherits from."""

from collections.abc import Iterable

from sglang_repro.runtime.scheduling.sequence import TokenSequence

# A prompt's last tokens, such as the opening of a thought, are often missing from the next turn's. A long
# prompt can afford to compute more of them again.
TAIL_SHARE, SHORTEST_TAIL, LONGEST_TAIL = 1 / 64, 16, 64


class CheckpointPolicy:
    """Says after how many of a sequence's tokens the recurrent state, or the window, is kept for others."""

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        """Asked at each admission. At `branches` it parts from a cached prefix or from a waiting prompt."""
        raise NotImplementedError(f"{type(self).__name__} must define positions(sequence, branches)")

    def at_end(self, sequence: TokenSequence) -> bool:
        """Whether to keep one where it has ended, or is preempted."""
        return True


class EndsAndBranches(CheckpointPolicy):
    """Marconi's rule, with a prompt's end and a point shortly before it."""

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        end = sequence.prompt_length
        tail = min(max(int(end * TAIL_SHARE), SHORTEST_TAIL), LONGEST_TAIL)
        return [*branches, end - tail, end]


class EveryFewTokens(CheckpointPolicy):
    def __init__(self, interval: int) -> None:
        self._interval = interval

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        return range(0, len(sequence.tokens) + sequence.outputs_left + 1, self._interval)

    def at_end(self, sequence: TokenSequence) -> bool:
        return False
