"""Finds the calls of tools in a growing text, in the form in which the model writes them."""

import json
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial

import regex  # It can match the start of a pattern.

from sglang_repro.inputs.call_syntax import CallSyntax, loose
from sglang_repro.inputs.turn_layout import TAG
from sglang_repro.runtime.serving.call_arguments import Arguments, JsonArguments, arguments_at, json_value
from sglang_repro.runtime.serving.chat_body import TOOL_NAME
from sglang_repro.runtime.serving.parameters import Schema

# In these patterns a space stands for a little white space, or none.
_KEY = '"(?:arguments|parameters)"'
_ASIDES = r'(?:"(?:type|id)" : "[^"]{0,64}" , ){0,2}'
# Arguments that follow their name are passed on as they come. Any other order waits for the whole object.
_HEAD = (
    rf'(?:\{{ {_ASIDES}"name" : "(?P<name>{TOOL_NAME})" , {_KEY} : (?=\{{)'
    rf'|(?P<whole>\{{) (?=(?:"(?:name|type|id)"|{_KEY}) :))'
)
_BETWEEN_CALLS = r'(?:, "id" : "[^"]{0,64}" )?\}? [,;]? '


def _spaced(pattern: str) -> str:
    return pattern.replace(" ", r"\s{0,16}")


@dataclass(frozen=True)
class CallForm:
    tools: Mapping[str, Schema] = field(default_factory=dict)
    """The parameters of each."""
    tag: str = ""
    """What a call follows that is one JSON object. Without one, any object that names a tool is a call."""
    starts_untagged: bool = False
    """A call at the very start of the reply needs no tag."""
    is_json: bool = False
    """Under a schema the reply is JSON alone, and a call only if it starts as one."""
    is_single: bool = False
    syntax: CallSyntax | None = None
    """How the model spells a call, if that is not as one JSON object."""
    markup: str = ""
    """A regex for what is neither prose nor a call."""

    @cached_property
    def heads(self) -> "list[regex.Pattern[str]]":
        """Patterns for a call's start and for markup. In one, a full match would hide an earlier partial."""
        call = self._own(self.syntax.head_pattern) if self.syntax else _spaced(self._opening + _HEAD)
        ways = [call] * bool(self.tools) + [f"(?P<markup>{self.markup})"] * bool(self.markup)
        return list(map(regex.compile, ways))

    @cached_property
    def adjoining_head(self) -> "regex.Pattern[str]":
        if self.syntax is None:
            return regex.compile(_spaced(rf" {_BETWEEN_CALLS}(?:\[ )?{_HEAD}"))
        return regex.compile(self._own(partial(loose, self.syntax.between or self.syntax.head)))

    def has_begun(self, part_of_head: str) -> bool:
        return any(
            tag in part_of_head for tag in re.findall(TAG, self.syntax.head if self.syntax else self.tag)
        )

    def triggers(self, names: Collection[str], arguments_key: str) -> tuple[tuple[str, str], ...]:
        """For `ToolCalls`: a call of one of these tools has begun, or a call whose name is still to come."""
        name = f"(?P<name>{'|'.join(map(re.escape, names))})"
        if syntax := self.syntax:
            later = syntax.between and loose(syntax.between, name) + syntax.after_name
            return tuple((head, "\\g<name>\n") for head in (syntax.head_pattern(name), later) if head)
        first = r"\A (?:\[ )?|" * self.starts_untagged
        start = rf"(?:{first}{self._opening}|\}} [,;]? )\{{ {_ASIDES}"
        named = _spaced(f'{start}"name" : "') + f'{name}"'
        return (named, r'{"name": "\g<name>"'), (_spaced(start + _KEY), f'{{"{arguments_key}"')

    @property
    def _opening(self) -> str:
        return rf" {loose(self.tag)} (?:\[ )?" if self.tag else r" (?:\[ )?"

    def _own(self, head: Callable[[str], str]) -> str:
        """A head counts once arguments follow it."""
        assert self.syntax is not None
        pairs, named = self.syntax.pairs, head(f"(?P<name>{TOOL_NAME})")
        if pairs is None:
            return _spaced(" ") + named + _spaced(r" (?=\{)")
        starts = "" if pairs.are_literals else f"{loose(pairs.before_key)}|{loose(self.syntax.end)}"
        return _spaced(" ") + named + _spaced("(?= ") + f"(?:{starts}))"


@dataclass(frozen=True)
class CallPart:
    index: int
    arguments: str
    """The next piece of their JSON."""
    name: str | None = None
    """In a call's first part only, like the id."""
    id: str | None = None


class CallReader:
    """However the text is cut into updates, it reads the same. Prose after a call is left out."""

    def __init__(self, form: CallForm) -> None:
        self.calls = self.whole_calls = 0
        self._form, self._at = form, 0
        self._adjoins_at = 0 if (form.starts_untagged or form.is_json) and not form.syntax else None
        """Where a call needs no tag."""
        self._arguments: Arguments | None = None
        self._written = ""
        self._candidate: JsonArguments | None = None

    def read(self, text: str, is_final: bool, is_cut: bool = False) -> tuple[str, list[CallPart]]:
        """The new prose, and the new parts of calls. A text that `is_cut` may end in half a head."""
        prose, parts = "", []
        if self._arguments and (more := self._more_arguments(self._arguments, text, is_final)):
            parts.append(CallPart(self.calls - 1, more))
        while not self._arguments:
            head = self._next_head(text, may_go_on=is_cut or not is_final)
            if head and head.partial and is_cut and not self._form.has_begun(head[0]):
                head = None
            prose += self._pass(text, head.start() if head else len(text))
            if not head or head.partial:
                break
            found = head.groupdict()
            name, arguments, end = found.get("name"), "", head.end()
            if found.get("markup"):
                self._at = end
                continue
            if found.get("whole"):
                if not self._candidate or self._candidate.start != head.start("whole"):
                    self._candidate = JsonArguments(head.start("whole"))
                if not self._candidate.is_closed:
                    self._candidate.read(text, is_final)
                if self._candidate.is_closed:
                    end = self._candidate.at
                    name, arguments = _whole_call(text[self._candidate.start : end])
                elif not is_final:
                    break
            if name not in self._form.tools:
                prose += self._pass(text, end)
                continue
            self._at = self._adjoins_at = end
            if arguments:
                parts += self.add(name, arguments)
            else:
                reader, self._written = arguments_at(end, self._form.syntax, self._form.tools[name]), ""
                parts.append(self._begin(name, self._more_arguments(reader, text, is_final)))
        return prose, parts

    def add(self, name: str, arguments: str) -> list[CallPart]:
        """A whole call."""
        if self.calls and self._form.is_single:
            return []
        self.whole_calls += isinstance(json_value(arguments), dict)
        return [self._begin(name, arguments)]

    def _begin(self, name: str, arguments: str) -> CallPart:
        self.calls += 1
        return CallPart(self.calls - 1, arguments, name, f"call_{uuid.uuid4().hex[:24]}")

    def _pass(self, text: str, end: int) -> str:
        passed, self._at = text[self._at : end], end
        return "" if self.calls else passed

    def _next_head(self, text: str, may_go_on: bool) -> "regex.Match[str] | None":
        """Partial, if the text ends in what may yet become one."""
        form, at = self._form, self._at
        if self.calls and form.is_single:
            return None
        if at == self._adjoins_at and (head := form.adjoining_head.match(text, at, partial=may_go_on)):
            return head
        is_at_start = form.is_json and not self.calls
        found = (
            (one.match if is_at_start else one.search)(text, at, partial=may_go_on)
            for one in (() if is_at_start and at else form.heads)
        )
        return min(filter(None, found), key=lambda head: head.start(), default=None)

    def _more_arguments(self, reader: Arguments, text: str, is_final: bool) -> str:
        self._written += (more := reader.read(text, is_final))
        self._at = self._adjoins_at = reader.at
        self._arguments = None if reader.is_closed else reader
        self.whole_calls += reader.is_closed and isinstance(json_value(self._written), dict)
        return more


def _whole_call(text: str) -> tuple[str | None, str]:
    """The name and the arguments, if that object is a call."""
    match json_value(text):
        case {"name": str(name), **rest} if len(given := rest.keys() - {"type", "id"}) <= 1:
            arguments = rest.get("arguments", rest.get("parameters")) if given else {}
            arguments = json_value(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return name, json.dumps(arguments, ensure_ascii=False)
    return None, ""
