"""The two built-in rules for checkpoints, and the class that any rule inherits from."""

from collections.abc import Iterable

from sglang_repro.runtime.scheduling.sequence import TokenSequence

# A template's opening of a reply, such as an empty thought, is often missing from the next turn's prompt.
REPLY_OPENING = 16


class CheckpointPolicy:
    """Says after how many of a sequence's tokens the recurrent state, or the window, is kept for others."""

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        """Asked at each admission. At `branches` it parts from a cached prefix or from a waiting prompt."""
        raise NotImplementedError(f"{type(self).__name__} must define positions(sequence, branches)")

    def at_end(self, sequence: TokenSequence) -> bool:
        """Whether to keep one where it has ended, or is preempted."""
        return True


class EndsAndBranches(CheckpointPolicy):
    """Marconi's rule, and a prompt's end."""

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        end = sequence.prompt_length
        return [*branches, end] if sequence.is_hint else [*branches, end - REPLY_OPENING, end]


class EveryFewTokens(CheckpointPolicy):
    def __init__(self, interval: int) -> None:
        self._interval = interval

    def positions(self, sequence: TokenSequence, branches: list[int]) -> Iterable[int]:
        return range(0, len(sequence.tokens) + sequence.outputs_left + 1, self._interval)

    def at_end(self, sequence: TokenSequence) -> bool:
        return False
