"""The tokenizer of a server's model, held by the client."""

from sglang_repro.inputs.chat_template import ChatTemplate


class ServerTokenizer:
    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.chat_template = ChatTemplate.of_tokenizer(self._tokenizer)
        self._added = self._tokenizer.encode("")
        self._bos = self._tokenizer.bos_token if self._added[:1] == [self._tokenizer.bos_token_id] else None

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text that starts with BOS gets no second one."""
        adds = add_special_tokens and not (self._bos and text.startswith(self._bos))
        return list(self._tokenizer.encode(text, add_special_tokens=adds, verbose=False))

    def prompt(self, text: str, add_special_tokens: bool) -> str | list[int]:
        """A text if the server will make the right tokens of it, since not every server takes ids."""
        if not self._added:
            return text
        ids, bare = self.encode(text, add_special_tokens), text.removeprefix(self._bos or "")
        return bare if self._tokenizer.encode(bare, verbose=False) == ids else ids
