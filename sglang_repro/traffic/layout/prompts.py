"""Tokenises a log's requests."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sglang_repro.protocol import require_unicode
from sglang_repro.traffic.layout.prefix_tree import Tokens
from sglang_repro.traffic.layout.synthetic_prompts import block_of_each
from sglang_repro.traffic.layout.vendor_blocks import Block
from sglang_repro.traffic.requests import Blocks, Request, parsed_tool

if TYPE_CHECKING:
    from sglang_repro.inputs.tokenizer import Tokenizer
    from sglang_repro.traffic.read.summary import ReadSummary

BATCH, KEPT_TOKENS = 64, 2**19
# A space between two words; and a run of text that ends before one, once it is long enough.
_GAP = re.compile(r" (?<=[\w.,] )(?=[A-Za-z])")
_RUN = re.compile(rf".{{256}}.*?(?={_GAP.pattern})|.+", re.DOTALL)
FIRST = "^"

Piece = str | int
"""A text, or the kind of a vendor's block that ends here."""
LaidOut = tuple[int, Request, list[Piece]]


class Prompt(NamedTuple):
    request: Request
    tokens: Tokens
    outputs: int = 0
    """How many of the tokens are the output's, which a later prompt may reuse."""


class PromptEncoder:
    """No token spans a special one, and in most tokenizers none spans two words. So text is cut there, and is
    tokenised once, however many prompts repeat it.
    """

    def __init__(
        self, tokenizer: "Tokenizer", in_blocks: Callable[[Request], list[Block] | None] = lambda _: None
    ) -> None:
        """`in_blocks` lays out a request that does not go through the chat template."""
        self._tokenizer, self._in_blocks = tokenizer, in_blocks
        self._bos = tokenizer.encode("")
        self._special = re.compile(tokenizer.separator_pattern())
        probe = "One of the 2 words in the middle, and at the end. It is"
        words = re.split(f"(?={_GAP.pattern})", probe)
        whole, *apart = tokenizer.encode_all([probe, *words], add_special_tokens=False)
        self._cuts_words = whole == [token for word in apart for token in word]
        self._line_end = tokenizer.encode_piece("\n")[-1:] or [0]
        self.vocabulary = tokenizer.spelling()
        self._dtype: type[np.integer[Any]] = np.uint16 if len(self.vocabulary) <= 2**16 else np.int32
        self._recent: dict[Piece, Tokens] = {}
        self._older: dict[Piece, Tokens] = {}
        self._words: dict[str, bytes] = {}
        self._kept = 0
        self._block_numbers: dict[int, int] = {}
        self.refused: set[int] = set()
        """The indices of the requests that were left out."""

    def prompts(self, requests: Iterable[Request], summary: "ReadSummary | None" = None) -> Iterator[Prompt]:
        """The next batch is tokenised, without the GIL, while the caller works on this one.

        With a `summary`, a request that the template refuses is counted there, and left out.
        """
        laid_out = self._laid_out(requests, summary)
        with ThreadPoolExecutor(1) as pool:
            batches = iter(lambda: list(islice(laid_out, BATCH)), [])
            started = ((b, pool.submit(self._encode, [pieces for _, _, pieces in b])) for b in batches)
            ahead = next(started, None)
            while ahead is not None:
                (batch, encoded), ahead = ahead, next(started, None)
                for (number, request, _), tokens in zip(batch, encoded.result(), strict=True):
                    if request.blocks:
                        tokens = self._block_tokens(request.blocks, number)
                    elif not request.messages and tokens[: len(self._bos)].tolist() != self._bos:
                        tokens = np.insert(tokens, 0, self._bos)  # In a chat, the template writes BOS.
                    yield Prompt(request, tokens)

    def decode(self, tokens: Tokens) -> str:
        return self._tokenizer.decode(np.where(tokens < 0, self._line_end, tokens).tolist(), specials=True)

    def _laid_out(self, requests: Iterable[Request], summary: "ReadSummary | None") -> Iterator[LaidOut]:
        for number, request in enumerate(requests):
            try:
                yield number, request, self._pieces(request)
            except ValueError as error:
                if summary is None:
                    raise ValueError(f"{request.place}: {error}") from None
                self.refused.add(number)
                summary.count_odd(str(error), request.place)
        if summary:
            summary.require_few_odd(len(self.refused), summary.requests)

    def _block_tokens(self, blocks: Blocks, own: int) -> Tokens:
        """Hashes are numbered, so that they fit in 32 bits. What follows the last block is `own`."""
        numbers = [self._block_numbers.setdefault(one, len(self._block_numbers)) for one in blocks.ids]
        return np.array([*numbers, ~own], np.int32)[block_of_each(blocks, np.arange(blocks.tokens))]

    def _pieces(self, request: Request) -> list[Piece]:
        if blocks := self._in_blocks(request):
            pieces: list[list[Piece]] = [[*self._runs(one.text), one.kind] for one in blocks]
            return [*chain(*pieces), "\n"]  # A reply's opening follows the last block.
        if not request.messages:
            return [*self._runs(request.prompt)]
        tools = list(map(parsed_tool, request.tools))
        text = self._tokenizer.chat_template.render(request.messages, True, tools=tools)
        starts = sorted({0, len(text), *(found.start() for found in self._special.finditer(text))})
        return [run for begin, end in pairwise(starts) for run in self._runs(text[begin:end])] or [""]

    def _runs(self, text: str) -> list[str]:
        require_unicode(text)
        return _RUN.findall(text) if self._cuts_words and text else [text]

    def _encode(self, prompts: list[list[Piece]]) -> list[Tokens]:
        if self._kept > KEPT_TOKENS:
            self._recent, self._older, self._words, self._kept = {}, self._recent, {}, 0
        wanted = {
            piece: self._older.get(piece) if isinstance(piece, str) else np.array([~piece], np.int32)
            for pieces in prompts
            for piece in pieces
            if piece not in self._recent
        }
        new = [str(piece) for piece, tokens in wanted.items() if tokens is None]
        encoded = dict(zip(new, self._by_words(new), strict=True))
        for piece, known in wanted.items():
            self._recent[piece] = tokens = encoded[str(piece)] if known is None else known
            self._kept += len(tokens) + 32  # An entry itself takes about that much room.
        return [np.concatenate([self._recent[piece] for piece in pieces]) for pieces in prompts]

    def _by_words(self, texts: list[str]) -> Iterator[Tokens]:
        """Looking a word up is quicker than tokenising it. FIRST marks a word with no space before it."""
        split = [_GAP.split(FIRST + text) if self._cuts_words else [FIRST + text] for text in texts]
        new = list(set[str]().union(*split).difference(self._words))
        spelt = [word[1:] if word[0] == FIRST else f" {word}" for word in new]
        for word, ids in zip(new, self._tokenizer.encode_all(spelt, add_special_tokens=False), strict=True):
            self._words[word] = np.array(ids, self._dtype).tobytes()
        return (np.frombuffer(b"".join(map(self._words.__getitem__, words)), self._dtype) for words in split)
