import json
from functools import lru_cache

from sglang_repro.runtime.constrained.automaton import AutomatonMachine
from sglang_repro.runtime.constrained.grammar import GrammarMachine
from sglang_repro.runtime.constrained.grammar_builder import regex_grammar, schema_grammar
from sglang_repro.runtime.constrained.worker import Worker

WORKER = Worker()


def both_machines(regex, vocabulary, tokenizer):
    automaton = AutomatonMachine(regex, vocabulary, WORKER)
    return automaton, GrammarMachine(regex_grammar(regex), vocabulary, tokenizer)


def schema_machine(schema, vocabulary, tokenizer):
    return GrammarMachine(schema_grammar(json.dumps(schema)), vocabulary, tokenizer)


def is_allowed(matcher, token):
    return bool(matcher.allowed()[token // 8] >> token % 8 & 1)


@lru_cache(4096)  # A schema's instances differ in little.
def _first_token(vocabulary, data):
    return vocabulary.encode(data)[0]


def can_produce(machine, text):
    """Whether a model that wants this text gets it through the masks and jumps, in the tokenizer's tokens."""
    matcher, rest, vocabulary = machine.matcher(), text.encode(), machine.vocabulary
    while rest:
        if matcher.must_end():
            return False
        tokens = matcher.forced_tokens()
        if not tokens:
            wanted = [_first_token(vocabulary, rest[:32]), vocabulary.byte_tokens.get(rest[0], 0)]
            tokens = next(([token] for token in wanted if is_allowed(matcher, token)), [])
        if not tokens or not rest.startswith(vocabulary.spell(tokens)):
            return False
        matcher.advance(tokens)
        rest = rest.removeprefix(vocabulary.spell(tokens))
    return matcher.may_end()
