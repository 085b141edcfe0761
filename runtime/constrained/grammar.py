"""JSON Schemas, and patterns too large for a whole automaton, through llguidance."""

import json
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from sglang_repro.inputs.pattern import translate
from sglang_repro.runtime.constrained.vocabulary import Vocabulary

MAX_SCHEMA_CHARACTERS = 262_144

# White space is fixed, as `json.dumps` writes it: more text is forced, and no model can write newlines for
# ever. The last two stop a schema from asking that what is not implemented be ignored.
_JSON: Any = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "lenient": False,
    "coerce_one_of": False,
}


def regex_grammar(regex: str) -> str:
    return _checked("regex", LLMatcher.grammar_from_regex(translate(regex).spelling))


def schema_grammar(text: str) -> str:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"the json_schema has {len(text)} characters; the limit is {MAX_SCHEMA_CHARACTERS}")
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict) and schema is not True:
            raise ValueError("it is not an object")
        grammar = LLMatcher.grammar_from_json_schema("{}" if schema is True else text, overrides=_JSON)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the json_schema is not valid: {error}") from None
    return _checked("json_schema", grammar)


def _checked(kind: str, grammar: str) -> str:
    """A warning counts as an error, since it means that a part would be ignored."""
    _, problems = LLMatcher.validate_grammar_with_warnings(grammar)
    if problems:
        raise ValueError(f"the {kind} is not supported: {' '.join(problems[0].split())[:300]}")
    return grammar


class _Tokens:
    """The vocabulary as llguidance reads one. Its end-of-text token is one that the model does not have."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._encode = vocabulary.encode
        self.tokens = [data or b"<%d>" % token for token, data in enumerate([*vocabulary.tokens, b""])]
        self.special_token_ids = [token for token, data in enumerate([*vocabulary.tokens, b""]) if not data]
        self.eos_token_id, self.bos_token_id = len(vocabulary.tokens), None

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


def grammar_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(vocabulary)))


class GrammarMachine:
    def __init__(self, grammar: str, vocabulary: Vocabulary, tokenizer: LLTokenizer) -> None:
        self.vocabulary = vocabulary
        self._start = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.matcher().allowed()  # Some grammars prove too complex only here.

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self._start.deep_copy())

    def matches(self, text: str) -> bool:
        matcher, tokens = self._start.deep_copy(), self.vocabulary.encode(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


class GrammarMatcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._require_sound()

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._require_sound()
        return mask

    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def must_end(self) -> bool:
        return self._matcher.is_stopped()

    def forced_bytes(self) -> bytes:
        return self._matcher.compute_ff_bytes()

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            raise ValueError(
                f"the constraint cannot be followed: {self._matcher.get_error().splitlines()[0]}"
            )
