"""Readers of a call's arguments. Each goes on from `at` in a growing text, and gives what is new as JSON."""

import json
import re
from contextlib import suppress

from sglang_repro.inputs.call_syntax import CallSyntax, Pairs, loose
from sglang_repro.runtime.serving.parameters import Schema, alternatives, has_type_of, is_plain_text

NOT_JSON = object()
BARE_WORD = r"[^\s<>'\"=:,()\[\]{}]+"

_JSON_MARK = re.compile(r'\\.?|["{}]', re.DOTALL)
_IN_QUOTES = re.compile(
    r"""(?P<shared>\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])"""
    r"""|(?P<python>\\'|\\x[0-9a-fA-F]{2}|\\U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|["\\\x00-\x1f]"""
)
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]", "=": ":"}


def json_value(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=int)  # Which refuses NaN, as a client's parser may.
    return NOT_JSON


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json_escape(found: re.Match[str]) -> str:
    character = found[0].encode().decode("unicode_escape") if found["python"] else found[0]
    return found["shared"] or _quoted(character)[1:-1]


class JsonArguments:
    """As the model wrote them, up to the brace that closes them. It reads each character once."""

    def __init__(self, start: int) -> None:
        self.start = self.at = start
        self.is_closed = self._in_string = False
        self._depth = 0

    def read(self, text: str, is_final: bool) -> str:
        before, self.at = self.at, len(text)
        for mark in _JSON_MARK.finditer(text, before):
            if mark[0] == "\\" and not is_final:  # What it escapes is still to come.
                self.at = mark.start()
            elif mark[0] == '"':
                self._in_string = not self._in_string
            elif mark[0] in "{}" and not self._in_string:
                self._depth += 1 if mark[0] == "{" else -1
                if not self._depth:
                    self.at, self.is_closed = mark.end(), True
                    break
        return text[before : self.at]


class LiteralArguments:
    """After an opening bracket: Python's `a='b', c=[True])`, or Gemma's `a:<|"|>b<|"|>}`."""

    def __init__(self, start: int, quote: str = "") -> None:
        self.at, self.is_closed, self._depth, self._due = start, False, 1, "{"
        mark = re.escape(quote) or "(?!)"
        self._token = re.compile(
            rf"\s*(?:{mark}(?P<raw>.*?){mark}"
            # Some templates escape no quotes, so one ends a text only if a sign follows.
            r"""|(?P<quoted>(["'])(?:\\.|[^\\])*?\3)(?=\s*[,:)\]}])"""
            rf"|(?P<key>{BARE_WORD}(?: {BARE_WORD})*)(?=\s*[:=])|(?P<word>{BARE_WORD})(?=\s*[,)\]}}])"
            r"|(?P<sign>[]\[(){},:=]))",
            re.DOTALL,
        )

    def read(self, text: str, is_final: bool) -> str:
        written, self._due = self._due, ""
        while token := self._token.match(text, self.at):
            kind = str(token.lastgroup)
            if kind == "sign":
                self._depth += (token[kind] in "([{") - (token[kind] in ")]}")
            if not self._depth:  # The bracket is left, since what stands between two calls starts with it.
                self.is_closed = True
                return written + "}"
            if kind == "quoted":
                written += f'"{_IN_QUOTES.sub(_json_escape, token[kind][1:-1])}"'
            elif kind in ("raw", "key"):
                written += _quoted(token[kind])
            else:
                written += _FROM_PYTHON.get(token[kind], token[kind]) + " " * (token[kind] in ",:=")
            self.at = token.end()
        return written


class TaggedArguments:
    """Such as `<parameter=a>b</parameter>`. Each is passed on when it is whole."""

    def __init__(self, start: int, pairs: Pairs, end: str, parameters: Schema) -> None:
        self.at, self.is_closed, self._due, self._count = start, False, "{", 0
        self._root, self._marks_text = parameters, pairs.before_text != pairs.before_other
        key = rf"\s*{loose(pairs.separator)}\s*{loose(pairs.before_key)}"
        self._end = re.compile(rf"\s*{loose(end)}")
        # Of the white space around a value, only the template's own line break is no part of it.
        first, last = ("\n?" * ends for ends in (pairs.before_text[-1] == "\n", pairs.after_text[0] == "\n"))
        self._pair = re.compile(
            rf"{key}(?P<key>[^<>\n]+?)(?:(?P<text>{loose(pairs.before_text)})|{loose(pairs.before_other)})"
            rf"{first}(?P<value>.*?){last}(?(text){loose(pairs.after_text)}|{loose(pairs.after_other)})"
            rf"(?={key}|{self._end.pattern})",
            re.DOTALL,
        )

    def read(self, text: str, is_final: bool) -> str:
        written, self._due = self._due, ""
        while pair := self._pair.match(text, self.at):
            key, raw = pair["key"].strip(), pair["value"]
            value = _quoted(raw) if self._marks_text and pair["text"] else self._typed(key, raw)
            written += f"{', ' * bool(self._count)}{_quoted(key)}: {value}"
            self.at, self._count = pair.end(), self._count + 1
        self.is_closed = bool(self._end.match(text, self.at))
        return written + "}" * self.is_closed

    def _typed(self, key: str, raw: str) -> str:
        """A string, unless it spells a value that the parameter can take, in JSON or in Python."""
        tools = (one.get("properties") for one in alternatives(self._root, self._root))
        schema: Schema = next((one[key] for one in tools if isinstance(one, dict) and key in one), {})
        ways = alternatives(schema, self._root)
        others = [] if {"const": raw} in ways else [one for one in ways if not is_plain_text(one)]
        written = _from_python(raw.strip()) if others else ""
        value = json_value(written)
        fits = value is not NOT_JSON and any(has_type_of(one, value, self._root) for one in others)
        return written if fits else _quoted(raw)


def _from_python(text: str) -> str:
    if json_value(text) is not NOT_JSON:
        return text
    if text.startswith(("'", '"')):  # No template quotes a text between tags, so these quotes are its own.
        return ""
    written = (literal := LiteralArguments(0)).read(text + ")", True)[1:-1]
    return written if literal.is_closed and literal.at == len(text) else ""


Arguments = JsonArguments | LiteralArguments | TaggedArguments


def arguments_at(start: int, syntax: CallSyntax | None, parameters: Schema) -> Arguments:
    if syntax is None or (pairs := syntax.pairs) is None:
        return JsonArguments(start)
    if pairs.are_literals:
        return LiteralArguments(start, pairs.text_end)
    return TaggedArguments(start, pairs, syntax.end, parameters)
