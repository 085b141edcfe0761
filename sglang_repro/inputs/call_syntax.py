"""How a model spells a call of a tool, read off the example that its chat template has written."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sglang_repro.inputs.turn_layout import NAME, TAG, common_end, common_start, pieces

# Some templates put a text in CDATA only if it has a bracket.
EXAMPLE = {"probe_a": "probe<text", "probe_b": 7007, "probe_c": [7007], "probe_d": "probe<text"}

_AS_JSON = re.compile(r"\s*".join(map(re.escape, re.findall(r'"\w+"|\w+|\S', json.dumps(EXAMPLE)))))
_AS_PAIRS = re.compile(
    r"probe_a(?P<before_text>.*?)probe<text(?P<after_text>.*?)"
    r"probe_b(?P<before_other>.*?)7007(?P<after_other>.*?)"
    r"probe_c(?P=before_other)\[7007\](?P=after_other)probe_d(?P=before_text)probe<text",
    re.DOTALL,
)
_OBJECT_HEAD = re.compile(rf'(.*?)\{{\s*"name":\s*"{NAME}",\s*"(arguments|parameters)":\s*', re.DOTALL)
# Harmony's models name the tool before or after the channel, whichever their template does.
_HARMONY_HEAD = r"(?:<\|channel\|>\w{1,16})? ?to=functions\.NAME(?![\w.:-])[^{]{0,64}?<\|message\|>"
_SPACE = r"\s{0,16}"


def loose(markup: str, name: str = "") -> str:
    """A regex for the markup, with any white space, ids and numbers. `name` matches the tool's name."""

    def pattern(piece: str) -> str:
        if piece.startswith("call0000"):
            return r"[\w-]{1,64}"
        return name if piece == NAME else r"\d{1,9}" if piece.isdigit() else re.escape(piece)

    return _SPACE.join(pattern(piece) for piece in pieces(markup) if not piece.isspace())


@dataclass(frozen=True)
class Pairs:
    """Arguments as keys and values: between tags, as in XML, or as literals, as in Python."""

    before_key: str
    before_text: str
    after_text: str
    before_other: str
    """Before a value that is not a string."""
    after_other: str
    separator: str

    @property
    def are_literals(self) -> bool:
        return not self.after_other.strip()

    @property
    def text_end(self) -> str:
        """What ends a string that has no escapes. Empty if strings are quoted as in Python."""
        return "" if self.after_text in "'\"" else self.after_text.strip()


@dataclass(frozen=True)
class CallSyntax:
    """The defaults are the form that we ask of a model whose template knows no calls."""

    head: str = f'<tool_call>\n{{"name": "{NAME}", "arguments": '
    """All that comes before the first call's arguments."""
    between: str | None = "}\n</tool_call>\n" + head
    """From one call's arguments to the next one's. None if a turn holds only one call."""
    closing: str = "}\n</tool_call>"
    pairs: Pairs | None = None
    """None if the arguments are JSON."""

    @classmethod
    def of_example(cls, text: str) -> Self | None:
        """`text` has one or two calls of NAME with the arguments EXAMPLE. None if they cannot be read."""
        parts, pairs = _AS_JSON.split(text), None
        if len(parts) == 1 and (found := _AS_PAIRS.search(text)):
            after_text = common_start(found["after_text"], text[found.end() :])
            gap = found["after_text"].removeprefix(after_text)
            before_key = common_end(gap, text[: found.start()])
            pairs = Pairs(
                before_key,
                found["before_text"],
                after_text,
                found["before_other"],
                found["after_other"].removesuffix(gap),
                gap.removesuffix(before_key),
            )
            parts = text.split(before_key + found[0] + after_text)
            is_bracketed = parts[0].endswith(("(", "{")) and not before_key
            if not (is_bracketed if pairs.are_literals else before_key.strip() and parts[-1].strip()):
                return None
        if len(parts) not in (2, 3) or NAME not in parts[0]:
            return None
        return cls(parts[0], parts[1] if len(parts) == 3 else None, parts[-1], pairs)

    @cached_property
    def as_object(self) -> tuple[str, str] | None:
        """If a call is one JSON object: what comes before it, and the key of its arguments."""
        found = _OBJECT_HEAD.fullmatch(self.head)
        return (found[1], found[2]) if found and NAME not in found[1] and not self.pairs else None

    @property
    def is_harmony(self) -> bool:
        return f"to=functions.{NAME}<|channel|>" in self.head

    @property
    def end(self) -> str:
        """The start of `closing`, which shows that no more pairs will come."""
        found = re.match(rf"\s*(?:[)}}]|{TAG}|[^>]*>?)", self.closing)
        return found[0] if found and self.pairs else ""

    @property
    def after_name(self) -> str:
        """A regex that shows a name to be whole, if nothing else in the head does."""
        return r"(?=[^\w.:-])" * self.head.rstrip().endswith(NAME)

    def head_pattern(self, name: str) -> str:
        """Only the last tag before the name is needed. The others may open a whole list of calls."""
        if self.is_harmony:
            return _HARMONY_HEAD.replace("NAME", name)
        before, _, after = self.head.rpartition(NAME)
        *optional, needed = re.split(r"(?=<|\[[A-Z_]+\])", before)
        front = "".join(f"(?:{loose(one, name)}{_SPACE})?" for one in optional if one.strip())
        return front + loose(needed + NAME + after, name) + self.after_name

    def example(self) -> str:
        """A call with its name and arguments left blank, for a prompt that has to show the form."""
        arguments = "{...}"
        if pairs := self.pairs:
            arguments = f"{pairs.before_key}...{pairs.before_text}...{pairs.after_text}"
        return self.head.replace(NAME, "...") + arguments + self.closing
