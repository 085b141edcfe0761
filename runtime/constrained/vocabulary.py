"""A tokenizer's tokens as bytes, and the way back from bytes to tokens in the middle of a text."""

import json
import re
from bisect import bisect_right
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_STRAY_BYTES = re.compile("([\udc80-\udcff]+)")


class Vocabulary:
    def __init__(self, tokenizer_json: str, size: int, eos_ids: frozenset[int]) -> None:
        description = json.loads(tokenizer_json)
        self._tokenizer = _for_continuations(description)
        self.tokens = _token_bytes(description, self._tokenizer.get_vocab(), size, eos_ids)
        """Empty for one that stands for no text."""
        self.byte_tokens = {data[0]: token for token, data in enumerate(self.tokens) if len(data) == 1}
        self._sorted = sorted(self.tokens)
        self.lengths = np.array(list(map(len, self.tokens)))
        self.starts = self.lengths.cumsum() - self.lengths
        self.joined = np.frombuffer(b"".join(self.tokens), dtype=np.uint8)

    @cached_property
    def has_quote_or_backslash(self) -> NDArray[np.bool_]:
        return np.array([b'"' in data or b"\\" in data for data in self.tokens])

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join(self.tokens[token] for token in tokens)

    def encode(self, data: bytes) -> list[int]:
        """The tokenizer's own tokens. Parts of characters, and text that it would alter, go byte by byte."""
        tokens = []
        for index, part in enumerate(_STRAY_BYTES.split(data.decode(errors="surrogateescape"))):
            raw = part.encode(errors="surrogateescape")
            ids = [] if index % 2 else self._tokenizer.encode(part, add_special_tokens=False).ids
            if max(ids, default=0) < len(self.tokens) and self.spell(ids) == raw:
                tokens += ids
            elif self.byte_tokens.keys() >= set(raw):
                tokens += [self.byte_tokens[byte] for byte in raw]
            else:
                raise ValueError(
                    f"the constraint requires {part[:100]!r}, which the model's tokens cannot spell"
                )
        return tokens

    def has_longer(self, data: bytes) -> bool:
        """Whether a token starts with these bytes and goes on."""
        after = bisect_right(self._sorted, data)
        return after < len(self._sorted) and self._sorted[after].startswith(data)


def _for_continuations(description: dict[str, Any]) -> Tokenizer:
    """A copy that puts no space in front of a text, and spells the names of special tokens as plain text."""

    def without_prefix(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(without_prefix, part))
        if not isinstance(part, dict):
            return part
        if part.get("type") == "Prepend":
            return {"type": "Sequence", "normalizers": []}
        changes = {"add_prefix_space": False, "prepend_scheme": "never"}
        return {key: changes.get(key, without_prefix(value)) for key, value in part.items()}

    stages = {stage: without_prefix(description[stage]) for stage in ("normalizer", "pre_tokenizer")}
    tokenizer = Tokenizer.from_str(json.dumps(description | stages))
    tokenizer.encode_special_tokens = True
    return tokenizer


def _token_bytes(
    description: dict[str, Any], ids: dict[str, int], size: int, eos_ids: frozenset[int]
) -> list[bytes]:
    decoder = json.dumps(description["decoder"], ensure_ascii=False)
    is_byte_level = '"ByteLevel"' in decoder
    if not is_byte_level and "▁" not in decoder:
        raise ValueError("regex and json_schema need a byte-level BPE or SentencePiece tokenizer")
    added = {
        token["id"]: b"" if token["special"] else token["content"].encode()
        for token in description["added_tokens"]
    }
    byte_of = _byte_level_alphabet()
    tokens = [b""] * size
    for piece, token in ids.items():
        if token >= size or token in eos_ids:
            continue
        if token in added:
            tokens[token] = added[token]
        elif is_byte_level:
            tokens[token] = piece.translate(byte_of).encode("latin-1")
        elif found := _BYTE_TOKEN.fullmatch(piece):
            tokens[token] = bytes.fromhex(found[1])
        else:
            tokens[token] = piece.replace("▁", " ").encode()
    return tokens


def _byte_level_alphabet() -> dict[int, int]:
    """Such a vocabulary writes a visible byte as itself, and the others as the characters from U+0100 on."""
    invisible = [byte for byte in range(256) if not chr(byte).isprintable() or byte == ord(" ")]
    return dict(enumerate(invisible, 0x100))
