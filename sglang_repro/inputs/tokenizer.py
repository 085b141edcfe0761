"""A checkpoint's tokenizer, safe to call from any thread."""

import re
from collections.abc import Sequence
from dataclasses import replace

import transformers

from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.protocol import require_unicode


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint, *, text_only: bool = False) -> None:
        # Without its files, Transformers would quietly build a tokenizer that has no vocabulary.
        if not checkpoint.has_tokenizer:
            raise ValueError(f"model {checkpoint.name!r} has no tokenizer.json")
        # AutoTokenizer builds its class's own pipeline, which may split text otherwise than the file does.
        is_whole = (checkpoint.folder / "tokenizer.json").is_file()
        loader = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
        try:
            wrapper = loader.from_pretrained(checkpoint.folder, trust_remote_code=False)
            # The wrapper changes its settings on each call, which threads cannot share.
            self._tokenizer = wrapper.backend_tokenizer
        except Exception as error:  # The Rust library raises plain Exception.
            raise ValueError(f"cannot load the tokenizer of {checkpoint.name!r}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.chat_template = ChatTemplate.of_tokenizer(wrapper)
        if checkpoint.has_vision:  # Older ones keep their template where a tokenizer does not look.
            own = checkpoint.optional_json("chat_template.json").get("chat_template")
            source = own or self.chat_template.source
            takes_parts = not text_only or "image" in (source or "")  # Such a one may not take plain text.
            self.chat_template = replace(
                self.chat_template, source=source, takes_parts=takes_parts, text_only=text_only
            )
        self._bos: int | None = wrapper.bos_token_id
        self.adds_bos = self._tokenizer.encode("").ids[:1] == [self._bos]
        self._line_break = self.encode("\n", False)
        vocabulary = self._tokenizer.get_vocab()
        self._size = max(vocabulary.values()) + 1
        self.longest_token = max(map(len, vocabulary))
        """In characters: no token stands for more text than this."""

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_all([text], add_special_tokens)[0]

    def encode_all(self, texts: list[str], add_special_tokens: bool = True) -> list[list[int]]:
        for text in texts:
            require_unicode(text)
        # The batch call lets go of the GIL, and skips the offsets.
        encoded = (one.ids for one in self._tokenizer.encode_batch_fast(texts, False, add_special_tokens))
        if not add_special_tokens:
            return list(encoded)
        # A client that has applied the chat template itself may not say so.
        return [ids[1:] if self.adds_bos and ids[:2] == [self._bos, self._bos] else ids for ids in encoded]

    def spelling(self) -> list[str]:
        """Each token as the vocabulary writes it."""
        return [self._tokenizer.id_to_token(number) or "" for number in range(self._size)]

    def separators(self) -> list[str]:
        """The special tokens that are one token wherever they stand, and take nothing before them along."""
        return [
            token.content
            for number, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
            and not (token.lstrip or token.normalized or token.single_word)
            and self.encode_piece(token.content) == [number]
        ]

    def separator_pattern(self) -> str:
        return "|".join(map(re.escape, self.separators())) or "(?!)"

    def without_bos(self, text: str) -> str:
        """For another system, whose tokenizer would add a second BOS."""
        return text.removeprefix(self.chat_template.special_tokens["bos_token"]) if self.adds_bos else text

    def encode_piece(self, text: str) -> list[int]:
        """For text that does not start a prompt, and so lacks the space that SentencePiece puts there."""
        require_unicode(text)
        lead, led = self._line_break, self._tokenizer.encode("\n" + text, add_special_tokens=False).ids
        return led[len(lead) :] if led[: len(lead)] == lead else self.encode(text, False)

    def end_ids(self) -> set[int]:
        """The end-of-text token, and the special token with which the chat template ends a reply."""
        template = self.chat_template
        closing = self.encode_piece(template.reply_layout.closing.strip())[:1]
        named = self.marks([template.special_tokens.get("eos_token", "")])
        return {*named, *(token for token in closing if not self.decode([token]))}

    def marks(self, tags: Sequence[str]) -> dict[int, str]:
        """The tags that are one token, by its id. It may be a special token, which decodes to nothing."""
        return {token: tag for tag in tags if (token := self._tokenizer.token_to_id(tag)) is not None}

    def to_json(self) -> str:
        description: str = self._tokenizer.to_str()
        return description

    def decode(self, ids: Sequence[int], *, specials: bool = False) -> str:
        text: str = self._tokenizer.decode(list(ids), skip_special_tokens=not specials)
        return text
