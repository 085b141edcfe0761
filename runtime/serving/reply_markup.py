"""The markup that a reply may hold around its thought, its answer and its calls."""

import json
from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from sglang_repro.inputs.call_syntax import loose
from sglang_repro.inputs.chat_template import ChatTemplate
from sglang_repro.inputs.tokenizer import Tokenizer

_HARMONY_CHANNEL = r"<\|channel\|>\w{1,16} ?(?:<\|constrain\|>)?(?:json)?<\|message\|>"


def special_tokens(
    tokenizer: Tokenizer, template: ChatTemplate, has_tools: bool, parsed: Mapping[str, Any] | None
) -> dict[str, int]:
    """The tokens that a reader looks for, but that a text would lack."""
    turn, syntax = template.turn_layout, template.tool_layout.syntax
    markup = [json.dumps(parsed, ensure_ascii=False).replace("\\", "")] if parsed else []
    markup += [turn.tags.start, turn.tags.end] if turn.tags else []
    markup += [turn.answer_opening, template.reply_layout.header] if turn.answer_opening else []
    markup += [syntax.head, syntax.between or "", syntax.closing] if has_tools else []
    markup += astuple(syntax.pairs) if has_tools and syntax.pairs else []
    hidden = {token for token in tokenizer.encode_piece(" ".join(markup)) if not tokenizer.decode([token])}
    return {text: token for token in sorted(hidden) if (text := tokenizer.decode([token], specials=True))}


def between_parts(template: ChatTemplate) -> str:
    """Where each part of a reply is a message of its own: a regex for what stands between two."""
    turn = template.turn_layout
    if not turn.answer_opening:
        return ""
    around = [turn.answer_opening, turn.answer_closing, template.reply_layout.header]
    ways = [loose(one) for one in [*around, turn.tags.end if turn.tags else ""] if one.strip()]
    return "|".join(ways + [_HARMONY_CHANNEL] * template.tool_layout.syntax.is_harmony)
