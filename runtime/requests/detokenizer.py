"""Turns tokens into text as they come, at a constant cost for each."""

import codecs
from collections.abc import Callable, Mapping, Sequence

INCOMPLETE = "\ufffd"
# A character has at most four bytes, and special tokens around it decode to nothing.
MAX_CONTEXT = 16


class Detokenizer:
    """A token's text depends on what precedes it: a leading space may be dropped, and a character may span
    tokens. So new tokens are decoded behind a few old ones, and the old ones' text is cut off.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        self._context: list[int]
        self._set_context(prompt)

    def add(self, *tokens: int) -> str:
        """Return the text that is now certain."""
        self._pending += tokens
        text = self.rest()
        if text.endswith(INCOMPLETE):
            if len(self._pending) <= MAX_CONTEXT:
                return ""
            # A run of broken bytes: only its last character can still change.
            self._context, self._pending = [], self._pending[-4:]
            self._context_length = max(len(self._decode(self._pending)) - 1, 0)
            return text[:-1]
        if text:
            self._set_context(self._context + self._pending)
        self._pending = []
        return text

    def peek(self, token: int) -> str:
        """The text that this token would add."""
        return self._decode([*self._context, *self._pending, token])[self._context_length :]

    def rest(self) -> str:
        """The text held back, for when no more tokens will come."""
        return self._decode(self._context + self._pending)[self._context_length :] if self._pending else ""

    def _set_context(self, tokens: Sequence[int]) -> None:
        """Keep the shortest tail that is whole characters."""
        for count in range(1, MAX_CONTEXT + 1):
            context = list(tokens[-count:])
            text = self._decode(context)
            if text and INCOMPLETE not in text:
                break
        else:
            if text.endswith(INCOMPLETE):  # Nothing can be built on a broken character.
                context, text = [], ""
        self._context, self._context_length = context, len(text)


class ByteDetokenizer:
    """For output under a constraint, whose text must be the very bytes that the constraint has checked.

    A tokenizer's decoder does not promise that: it may drop a first space, or mend a character that is cut.
    """

    def __init__(self, token_bytes: Sequence[bytes], marks: Mapping[int, str]) -> None:
        self._token_bytes, self._marks = token_bytes, marks
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        return self._decoder.decode(self._marks.get(token, "").encode() or self._token_bytes[token])

    def peek(self, token: int) -> str:
        pending, _ = self._decoder.getstate()
        return (pending + self._token_bytes[token]).decode(errors="ignore")

    def rest(self) -> str:
        return ""
