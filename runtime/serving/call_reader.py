"""Finds the calls of tools in a growing text, in the form in which the model writes them."""

import json
import re
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import regex  # It can match the start of a pattern.

from sglang_repro.runtime.serving.chat_body import TOOL_NAME

# In these patterns a space stands for a little white space, or none.
_KEY = '"(?:arguments|parameters)"'
_ASIDES = r'(?:"(?:type|id)" : "[^"]{0,64}" , ){0,2}'
# Arguments that follow their name are passed on as they come. Any other order waits for the whole object.
_HEAD = (
    rf'(?:\{{ {_ASIDES}"name" : "(?P<name>{TOOL_NAME})" , {_KEY} : (?=\{{)'
    rf'|(?P<whole>\{{) (?=(?:"(?:name|type|id)"|{_KEY}) :))'
)
_BETWEEN_CALLS = r'(?:, "id" : "[^"]{0,64}" )?\}? [,;]? '
_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)


def _spaced(pattern: str) -> str:
    return pattern.replace(" ", r"\s{0,16}")


_ADJOINING = regex.compile(_spaced(rf" {_BETWEEN_CALLS}(?:\[ )?{_HEAD}"))


@dataclass(frozen=True)
class CallForm:
    names: Collection[str] = ()
    tag: str = ""
    """What a call follows. Without one, any object that names a tool is a call."""
    starts_untagged: bool = False
    """A call at the very start of the reply needs no tag."""
    is_json: bool = False
    """Under a schema the reply is JSON alone, and a call only if all of it is one."""
    is_single: bool = False

    @property
    def _opening(self) -> str:
        return rf" {regex.escape(self.tag)} (?:\[ )?" if self.tag else r" (?:\[ )?"

    @cached_property
    def head(self) -> "regex.Pattern[str]":
        return regex.compile(_spaced(self._opening + _HEAD))

    def triggers(self, names: Collection[str], arguments_key: str) -> tuple[tuple[str, str], ...]:
        """For `ToolCalls`: a call of one of these tools has begun, or a call whose name is still to come."""
        first = r"\A (?:\[ )?|" * self.starts_untagged
        start = rf"(?:{first}{self._opening}|\}} [,;]? )\{{ {_ASIDES}"
        named = f'{start}"name" : "({"|".join(map(re.escape, names))})"'
        return (_spaced(named), r'{"name": "\1"'), (_spaced(start + _KEY), f'{{"{arguments_key}"')


@dataclass(frozen=True)
class CallPart:
    index: int
    arguments: str
    """The next piece of their JSON."""
    name: str | None = None
    """In a call's first part only, like the id."""
    id: str | None = None


class _ObjectScanner:
    """Looks for the brace that closes a JSON object, and reads each character once."""

    def __init__(self, start: int) -> None:
        self.start = self.at = start
        self._depth, self._in_string = 0, False

    def is_closed_in(self, text: str, is_final: bool) -> bool:
        marks, self.at = _JSON_MARK.finditer(text, self.at), len(text)
        for mark in marks:
            if mark[0] == "\\" and not is_final:  # What it escapes is still to come.
                self.at = mark.start()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self.at = mark.end()
                    return True
        return False


class CallReader:
    """However the text is cut into updates, it reads the same. Prose after a call is left out."""

    def __init__(self, form: CallForm) -> None:
        self.calls = self.whole_calls = 0
        self._form, self._at = form, 0
        self._adjoins_at = 0 if form.starts_untagged or form.is_json else None
        """Where a call needs no tag."""
        self._arguments: _ObjectScanner | None = None
        self._candidate: _ObjectScanner | None = None

    def read(self, text: str, is_final: bool) -> tuple[str, list[CallPart]]:
        """The new prose, and the new parts of calls."""
        prose, parts = "", []
        if self._arguments and (more := self._more_arguments(self._arguments, text, is_final)):
            parts.append(CallPart(self.calls - 1, more))
        while not self._arguments:
            head = self._next_head(text, is_final)
            prose += self._pass(text, head.start() if head else len(text))
            if not head or head.partial:
                break
            name, arguments, end = head["name"], "", head.end()
            if head["whole"]:
                if not self._candidate or self._candidate.start != head.start("whole"):
                    self._candidate = _ObjectScanner(head.start("whole"))
                if self._candidate.is_closed_in(text, is_final):
                    end = self._candidate.at
                    name, arguments = _whole_call(text[self._candidate.start : end])
                elif not is_final:
                    break
            if name not in self._form.names:
                prose += self._pass(text, end)
                continue
            self._at = self._adjoins_at = end
            if arguments:
                self.whole_calls += 1
            else:
                arguments = self._more_arguments(_ObjectScanner(end), text, is_final)
            parts.append(CallPart(self.calls, arguments, name, f"call_{uuid.uuid4().hex[:24]}"))
            self.calls += 1
        return prose, parts

    def _pass(self, text: str, end: int) -> str:
        passed, self._at = text[self._at : end], end
        return "" if self.calls else passed

    def _next_head(self, text: str, is_final: bool) -> "regex.Match[str] | None":
        """Partial, if the text ends in what may yet become one."""
        form, partial = self._form, not is_final
        if not form.names or (self.calls and form.is_single):
            return None
        if self._at == self._adjoins_at and (head := _ADJOINING.match(text, self._at, partial=partial)):
            return head
        return None if form.is_json else form.head.search(text, self._at, partial=partial)

    def _more_arguments(self, scanner: _ObjectScanner, text: str, is_final: bool) -> str:
        """As the model wrote them, up to the brace that closes them."""
        is_closed = scanner.is_closed_in(text, is_final)
        more, self._at = text[self._at : scanner.at], scanner.at
        self._arguments, self._adjoins_at = None if is_closed else scanner, scanner.at
        if is_closed:
            self.whole_calls += _json(text[scanner.start : scanner.at]) is not None
        return more


def _json(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=int)  # Which refuses NaN, as a client's parser may.
    return None


def _whole_call(text: str) -> tuple[str | None, str]:
    """The name and the arguments, if that object is a call."""
    match _json(text):
        case {"name": str(name), **rest} if len(given := rest.keys() - {"type", "id"}) <= 1:
            arguments = rest.get("arguments", rest.get("parameters")) if given else {}
            if isinstance(arguments := _json(arguments) if isinstance(arguments, str) else arguments, dict):
                return name, json.dumps(arguments, ensure_ascii=False)
    return None, ""
