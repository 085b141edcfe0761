"""Grammars, in llguidance's Lark, for calls that are in the model's own syntax and that fit their tools."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping

from sglang_repro.inputs.call_syntax import CallSyntax, Pairs
from sglang_repro.inputs.pattern import translate
from sglang_repro.inputs.turn_layout import NAME
from sglang_repro.protocol import Unsupported, require_integer
from sglang_repro.runtime.constrained.grammar_builder import guards_keys, json_rule
from sglang_repro.runtime.serving.call_arguments import BARE_WORD
from sglang_repro.runtime.serving.parameters import Schema, alternatives, is_plain_text

_LISTS_PARAMETERS = {"type", "properties", "required", "additionalProperties"}
# The token that ends a call often goes on, as `"}}\n` does. Barred from it, a model goes on with its string.
_WHATEVER_FOLLOWS = "/(?s:.*)/"
_END_OF_OBJECT = r'(", \"id\": \"" /[A-Za-z0-9_-]{1,64}"/)? "}"'  # Mistral's models number their calls.


class CallGrammar:
    def __init__(self, syntax: CallSyntax, specials: Mapping[str, int]) -> None:
        """`specials` are the tokens in the syntax that stand for no text, and so must be named by id."""
        self._syntax, self._specials = syntax, specials
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
        self._rules: dict[str, str] = {}

    def reply(self, tools: Mapping[str, Schema], is_list: bool, answer: tuple[str, Schema] | None) -> str:
        """Calls, or else an answer: some markup, and JSON of a schema."""
        arguments = {name: self._arguments(name, parameters) for name, parameters in tools.items()}

        def call(head: str) -> str:
            ways = (f"{self._text(head.replace(NAME, name))} {rule}" for name, rule in arguments.items())
            return f"({' | '.join(ways)})"

        more = f"{call(self._syntax.between)}*" if is_list and self._syntax.between else ""
        other = f" | {self._text(answer[0])} {self._json(answer[1])}" if answer else ""
        return self._grammar(f"{call(self._syntax.head)} {more} {self._text(self._syntax.closing)}{other}")

    def rest_of_call(self, tools: Mapping[str, Schema]) -> str:
        """A tool's name and a line break stand for the head of a call, which has been written."""
        head, end = self._syntax.head, self._text(self._syntax.end)
        space = "\n" + head.removeprefix(head.rstrip())
        ways = (f"{self._text(name + space)} {self._arguments(name, one)}" for name, one in tools.items())
        return self._grammar(f"({' | '.join(ways)}) {end} {_WHATEVER_FOLLOWS}")

    def objects(self, strict: Mapping[str, Schema], offered: Iterable[str], key: str) -> str:
        """A call that starts with its arguments may turn out to be of any tool, and then fits that one."""
        ways = [(f'{{"name": "{name}", "{key}": ', one, "") for name, one in strict.items()]
        ways += [
            (f'{{"{key}": ', strict.get(name, {"type": "object"}), f', "name": "{name}"') for name in offered
        ]
        calls = (f"{self._text(start)} {self._json(one)} {self._text(end)}" for start, one, end in ways)
        return self._grammar(f"({' | '.join(calls)}) {_END_OF_OBJECT} {_WHATEVER_FOLLOWS}")

    def _grammar(self, start: str) -> str:
        rules = (f"{name}{'[lazy]' * name.startswith('lazy')}: {body}" for body, name in self._rules.items())
        return "\n".join([f"start: {start}", *rules])

    def _rule(self, body: str, kind: str = "rule") -> str:
        return self._rules.setdefault(body, f"{kind}_{len(self._rules)}")

    def _json(self, schema: Schema) -> str:
        return self._rule(json_rule(json.dumps(schema)))

    def _text(self, markup: str, unmarked: str = "", more: str = "") -> str:
        """`unmarked` follows `markup`. It is a client's, so it is text even if it spells a special token."""
        parts, later = self._special.split(markup), self._special.split(more)
        parts[-1:] = [parts[-1] + unmarked + later[0], *later[1:]]
        return " ".join(
            f"<[{self._specials[part]}]>" if number % 2 else json.dumps(part, ensure_ascii=False)
            for number, part in enumerate(parts)
            if part or len(parts) == 1
        )

    def _arguments(self, name: str, parameters: Schema) -> str:
        if (pairs := self._syntax.pairs) is None:
            return self._json(parameters)
        untyped = {key: value for key, value in parameters.items() if key != "type"}
        ways = alternatives(untyped if "$ref" in parameters else parameters, parameters)
        match ways:
            case [dict(tool)] if tool.keys() <= _LISTS_PARAMETERS and not guards_keys(json.dumps(parameters)):
                listed, required = tool.get("properties", {}), tool.get("required", [])
            case _:
                listed = required = None
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise Unsupported(
                f"this model's calls are not JSON, so the parameters of {name} can be enforced only as "
                "properties and required, without minProperties or control characters"
            )
        # From the last backwards: the pairs that are left if none has been written, and if one has.
        first = later = '""'
        unlisted: Schema = {str(key): {} for key in required if str(key) not in listed}
        for key, schema in reversed([*listed.items(), *unlisted.items()]):
            if not re.fullmatch(BARE_WORD if pairs.are_literals else r'[^<>"\s]+( [^<>"\s]+)*', key):
                raise Unsupported(f"this model's form of a call cannot spell the parameter {key!r} of {name}")
            if values := " | ".join(self._values(pairs, alternatives(schema, parameters), parameters, key)):
                pair, is_optional = f"{self._rule(values)} {later}", key not in required
                first = self._rule(pair + f" | {first}" * is_optional)
                later = self._rule(f"{self._text(pairs.separator)} {pair}" + f" | {later}" * is_optional)
            elif key in required:
                raise ValueError(f"no value fits the parameter {key!r} of {name}")
        return first

    def _values(self, pairs: Pairs, ways: list[Schema], root: Schema, key: str) -> Iterator[str]:
        as_text, as_other = (
            self._text(pairs.before_key, key, one) for one in (pairs.before_text, pairs.before_other)
        )
        for one in ways:
            if not (pairs.text_end and is_plain_text(one)):
                yield f"{as_other} {self._json(_with_root(one, root))} {self._text(pairs.after_other)}"
            # A model that writes Python may prefer its own quotes to JSON's, for a text without escapes.
            is_simple = pairs.after_text == "'" and not re.search(r"['\\]", str(one.get("const")))
            if is_plain_text(one) and (pairs.text_end or is_simple):
                yield f"{as_text} {self._unescaped(one, pairs.after_text)}"

    def _unescaped(self, schema: Schema, ending: str) -> str:
        if "const" in schema:
            return self._text("", schema["const"], ending)
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        require_integer("minLength", least, 0)
        require_integer("maxLength", least if most is None else most, least)
        character = r"[^\\]" if ending == "'" else "."
        text = f"/(?s:{character}{{{least},{'' if most is None else most}}})/"
        spelled, *_ = self._special.split(ending)
        if mark := spelled.strip():
            text = f"({text} & ~/(?s:.*){translate(re.escape(mark)).spelling}(?s:.*)/)"
        rule = self._rule(f"{text} {json.dumps(spelled, ensure_ascii=False)}", "TEXT")
        # Unless it is told, llguidance cannot see that such a text is over, and fails at a special token.
        return f"{self._rule(rule, 'lazy') if mark else rule} {self._text(ending.removeprefix(spelled))}"


def _with_root(schema: Schema, root: Schema) -> Schema:
    """One parameter's schema, whose references still lead into that of the whole tool."""
    if '"$ref"' not in json.dumps(schema):
        return schema
    own = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    moved = json.dumps({**schema, "$defs": {"tool": own}}).replace('"$ref": "#', '"$ref": "#/$defs/tool')
    return dict(json.loads(moved))
