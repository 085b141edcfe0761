"""Makes a grammar for llguidance and tries it out. This runs in a worker: the engine gets what survives."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sglang_repro.inputs.pattern import translate
from sglang_repro.runtime.constrained.schema import read_schema

# White space is fixed, as `json.dumps` writes it: more text is forced, and no model can stall on newlines.
_LAYOUT: Any = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NAMES_A_CONTROL_CHARACTER = re.compile(r"\\(u00|x)([01]|7[fF])")
_ONE_OF = (
    "it has a oneOf whose alternatives may overlap; use anyOf, or give each one its own type, "
    "or a required property with its own const string"
)


class Grammar(NamedTuple):
    text: str
    guards_keys: bool = False
    """Whether the text alone would let a wrong key through."""


def regex_grammar(regex: str) -> Grammar:
    return Grammar(_checked("regex", LLMatcher.grammar_from_regex(translate(regex).spelling)))


def schema_grammar(text: str) -> Grammar:
    schema = json.dumps(read_schema(text))
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema, overrides=_options(schema))
    except ValueError as error:
        raise ValueError(f"the json_schema is not valid: {error}") from None
    return Grammar(_checked("json_schema", grammar), guards_keys(schema))


def json_rule(text: str) -> str:
    """A schema as a rule in Lark."""
    return f"%json {json.dumps((schema := read_schema(text)) | {'x-guidance': _options(json.dumps(schema))})}"


def lark_grammar(text: str) -> Grammar:
    _checked("json_schema", re.sub(r"<\[\d+\]>", "<[0]>", text))  # The trial has few token ids.
    return Grammar(text, any(map(guards_keys, re.findall("%json .*", text))))


def guards_keys(schema: str) -> bool:
    return bool(
        _NAMES_A_CONTROL_CHARACTER.search(schema) or re.search(r'"minProperties": (?![01]\b)', schema)
    )


def _options(schema: str) -> Any:
    # llguidance tells keys apart by their spelling, so "\u0061" would escape the schema of "a". Such escapes
    # are therefore barred, unless the schema may need one.
    needs_escapes = bool(_NAMES_A_CONTROL_CHARACTER.search(schema))
    return _LAYOUT | {"json_allowed_escapes": 'nrbtf"\\' + "u" * needs_escapes}


def start_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


def _checked(kind: str, grammar: str) -> str:
    """Runs the grammar up to its first choice. A warning is an error too: it means that a part is ignored."""
    matcher = start_matcher(_byte_tokenizer(), grammar)
    warnings = matcher.get_grammar_warnings()
    matcher.consume_tokens(matcher.compute_ff_tokens())
    if not matcher.is_stopped():
        matcher.compute_bitmask()
    if problem := matcher.get_error() or "".join(warnings[:1]):
        problem = problem.replace("<non-verbose/>", "").replace("NoExtensionBias", "nothing fits it")
        # A place in a grammar that the user never saw, and its lines.
        problem = re.sub(r"\Aat \d+\(\d+\): |\s+\d+ \| .*", "", problem, flags=re.DOTALL)
        problem = _ONE_OF if "coerce_one_of" in problem else " ".join(problem.split())[:300]
        raise ValueError(f"the {kind} is not supported: {problem}")
    return grammar


class Tokens:
    """A vocabulary as llguidance reads one. Its end-of-text token is one that the model does not have."""

    def __init__(self, tokens: list[bytes], encode: Callable[[bytes], list[int]]) -> None:
        self._encode = encode
        self.tokens = [data or b"<%d>" % token for token, data in enumerate([*tokens, b""])]
        self.special_token_ids = [token for token, data in enumerate([*tokens, b""]) if not data]
        self.eos_token_id, self.bos_token_id = len(tokens), None

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(Tokens([bytes([byte]) for byte in range(256)], list)), slices=[])
