"""A model's chat template, as data that a server can hand to its clients."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from sglang_repro.inputs.reply_layout import ReplyLayout
from sglang_repro.inputs.tool_layout import PROBE_TOOL, Tool, ToolLayout
from sglang_repro.inputs.turn_layout import Turn, TurnLayout
from sglang_repro.protocol import IMAGE_MARK, VIDEO_MARK, Message, Unsupported

# Names that mean something to the renderer itself, and so cannot be a template's variables.
_RESERVED = {"add_generation_prompt", "chat_template", "continue_final_message", "conversations", "messages"}
_RESERVED |= {"return_assistant_tokens_mask", "tools"}


@dataclass(frozen=True)
class ChatTemplate:
    source: str | None
    special_tokens: dict[str, str]
    takes_parts: bool = False
    """A vision model's template takes a turn as a list of texts and images, and writes no BOS."""
    tool_use_source: str | None = None
    """A second template, for conversations that offer tools."""
    response_template: dict[str, Any] | None = None
    """Tells Transformers' parser how to read a reply."""
    text_only: bool = False
    """It may take parts, but its model is served without a tower, so no text is a mark."""

    @classmethod
    def of_tokenizer(cls, tokenizer: Any) -> "ChatTemplate":
        source = tokenizer.chat_template
        named = source if isinstance(source, dict) else {"default": source}
        response = getattr(tokenizer, "response_template", None)
        return cls(named.get("default"), tokenizer.special_tokens_map, False, named.get("tool_use"), response)

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        arguments: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Tool] = (),
    ) -> str:
        """`tools`, and messages that call them or answer a call, have the shapes of OpenAI's chat API."""
        if tools and self.tool_use_source:
            return self.for_tools.render(
                messages, add_generation_prompt, arguments, continue_final_message, tools
            )
        offered = None
        if tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages):
            messages, offered = self.tool_layout.arrange(messages, tools), self.tool_layout.offered(tools)
        return self._render(messages, offered, add_generation_prompt, arguments, continue_final_message)

    @cached_property
    def tool_layout(self) -> ToolLayout:
        has_parser = "tool_calls" in (self.response_template or {}).get("fields", ())
        return ToolLayout.probe(self._show, self.turn_layout, has_parser)

    @cached_property
    def turn_layout(self) -> TurnLayout:
        return TurnLayout.probe(partial(self._show, tools=[PROBE_TOOL]), self.source or "")

    @cached_property
    def reply_layout(self) -> ReplyLayout:
        return ReplyLayout.probe(self.render)

    @cached_property
    def takes_later_system(self) -> bool:
        """Many templates refuse or drop a system message other than the first."""
        roles = ("system", "system", "user", "assistant", "system", "user")
        turns = [{"role": role, "content": f"probe_{number}"} for number, role in enumerate(roles)]
        text = self._show(*turns, opens=True)
        return all(turn["content"] in text for turn in turns)

    @cached_property
    def for_tools(self) -> "ChatTemplate":
        """The template for a conversation that offers tools."""
        return (
            replace(self, source=self.tool_use_source, tool_use_source=None) if self.tool_use_source else self
        )

    def _show(self, *turns: Turn, tools: list[Tool] | None = None, opens: bool = False) -> str:
        try:
            return self._render(turns, tools, opens)
        except ValueError:
            return ""

    def _render(
        self,
        messages: Sequence[Message],
        tools: list[Tool] | None,
        add_generation_prompt: bool = False,
        arguments: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        # Here, because a client that uses no roles should not have to load Transformers.
        from transformers.utils.chat_template_utils import render_jinja_template

        if self.source is None:
            raise Unsupported("the model has no chat template, so it cannot take roles or messages")
        if reserved := _RESERVED.intersection(arguments or {}):
            raise ValueError(f"chat_template_kwargs cannot set {min(reserved)}")
        if continue_final_message and add_generation_prompt:
            raise ValueError("only one of continue_final_message and add_generation_prompt can be true")
        variables: dict[str, Any] = {**self.special_tokens, **(arguments or {})}
        try:
            rendered: Any = render_jinja_template(
                [[{**message, "content": self._content(message["content"])} for message in messages]],
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"the model's chat template refuses this conversation: {error}") from error
        return str(rendered[0][0])

    def _content(self, text: str | None) -> str | list[dict[str, str]] | None:
        if not self.takes_parts or text is None:
            return text
        if self.text_only:
            return [{"type": "text", "text": text}]
        # A template that knows no video would drop one, so its mark stays in the text.
        kinds = {IMAGE_MARK: "image"} | ({VIDEO_MARK: "video"} if "video" in (self.source or "") else {})
        pieces = [piece for piece in re.split(f"({'|'.join(kinds)})", text) if piece] or [""]
        return [
            {"type": kinds[piece]} if piece in kinds else {"type": "text", "text": piece} for piece in pieces
        ]
