"""What the engine asks of a constraint, whichever way it was compiled."""

import codecs
from typing import Protocol

from sglang_repro.runtime.constrained.vocabulary import Vocabulary


class Matcher(Protocol):
    """One output's place in a machine. Only the bytes so far matter, not how they were cut into tokens."""

    def advance(self, tokens: list[int]) -> None: ...

    def allowed(self) -> bytes:
        """A bit for each token that can come next, lowest first. No end-of-text token is among them."""

    def may_end(self) -> bool: ...

    def must_end(self) -> bool: ...

    def forced_bytes(self) -> bytes:
        """What every match goes on with."""

    def forced_tokens(self) -> list[int]:
        """The tokens of those bytes, short of any tail that a longer token could span."""


class Machine(Protocol):
    vocabulary: Vocabulary

    def matcher(self) -> Matcher: ...

    def matches(self, text: str) -> bool: ...


def whole_characters(data: bytes) -> bytes:
    """Without a last character that is not complete."""
    return data[: codecs.utf_8_decode(data, "replace", False)[1]]
