"""Whatever the model picks among the allowed tokens, a finished output fits its schema."""

import datetime
import json
import random

import jsonschema
import numpy as np
import pytest

from tests.support.constraints import can_produce, schema_machine

KEYS = ["a", "b", "ab", "", "é", "\t", '"', "\\", "\x01", "const", "format"]
NUMBERS = [
    0,
    1,
    -1,
    7,
    10,
    99,
    -100,
    0.5,
    -2.25,
    0.1,
    12.345,
    1e-3,
    2**53,
    2**53 + 1,
    -(2**53) - 3,
    2**63 - 1,
]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
PATTERNS = ["^a", "b$", "^[a-c]{1,3}$", r"^\d+$", '["\\\\]', "^(ab|é)*$"]
INTEGER = {"type": "integer"}


def any_schema(rng, depth):
    def some(**makers):
        return {keyword: make() for keyword, make in makers.items() if rng.random() < 0.4}

    def inner():
        return any_schema(rng, depth - 1)

    def several(choices):
        return rng.sample(choices, rng.randint(1, 2))

    def count():
        return rng.randint(0, 3)

    def number():
        bounds = {bound: rng.choice(NUMBERS) for bound in several(BOUNDS)}
        step = some(multipleOf=lambda: rng.choice([2, 3, 10]))
        return {"type": rng.choice(["integer", "number"]), **bounds, **step}

    def an_object():
        return {"type": "object"} | some(
            properties=lambda: {key: inner() for key in several(KEYS)},
            required=lambda: several(KEYS),
            patternProperties=lambda: {rng.choice(PATTERNS): inner()},
            additionalProperties=lambda: rng.choice([False, inner()]),
            minProperties=count,
        )

    leaves = [
        number,
        lambda: {"enum": several([*NUMBERS, *KEYS, None, True, [1.5], {"a": 2}])},
        lambda: {"type": "string", "format": rng.choice(["date", "ipv4", "uuid"])},
        lambda: (
            {"type": "string"} | some(pattern=lambda: rng.choice(PATTERNS), minLength=count, maxLength=count)
        ),
    ]
    branches = [
        an_object,
        an_object,
        lambda: (
            {"type": "array"}
            | some(items=inner, prefixItems=lambda: [inner()], minItems=count, maxItems=count)
        ),
        lambda: {rng.choice(["anyOf", "allOf", "oneOf"]): [inner(), inner()]},
        lambda: {"type": ["null", "array"], "items": {"$ref": "#"}},
    ]
    return rng.choice(branches if rng.random() < depth / 2 else leaves)()


def random_output(machine, rng):
    """Prefers the characters that end things or make keys alike. None if it has not finished."""
    matcher, vocabulary, tokens = machine.matcher(), machine.vocabulary, []
    liked = [vocabulary.byte_tokens[byte] for byte in b'""""}}]],ab\\u0016']
    for _ in range(100):
        tokens += (forced := matcher.forced_tokens())
        matcher.advance(forced)
        if matcher.must_end() or (matcher.may_end() and rng.random() < 0.3):
            return vocabulary.spell(tokens).decode()
        mask = np.unpackbits(np.frombuffer(matcher.allowed(), np.uint8), bitorder="little")
        allowed = np.flatnonzero(mask[: len(vocabulary.tokens)]).tolist()
        if not allowed:
            return vocabulary.spell(tokens).decode()
        preferred = [token for token in liked if mask[token] and rng.random() < 0.4]
        tokens.append(rng.choice(preferred or allowed))
        matcher.advance(tokens[-1:])
    return None


def test_random_outputs_fit_random_schemas(either_vocabulary):
    rng, checked = random.Random(0), 0
    for _ in range(120):
        schema = any_schema(rng, rng.randint(0, 2))
        try:
            machine = schema_machine(schema, *either_vocabulary)
        except ValueError:
            continue
        validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
        for text in filter(None, (random_output(machine, rng) for _ in range(4))):
            assert validator.is_valid(json.loads(text)), (schema, text)
            checked += 1
    assert checked > 250


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": INTEGER}}, '{"a": 1, "b": "x"}', r'{"\u0061": "x"}'),
        ({"patternProperties": {"^a": INTEGER}}, '{"ab": 1}', r'{"\u0061b": "x"}'),
        ({"properties": {"\n": INTEGER}}, r'{"\n": 1}', r'{"\u000a": "x"}'),
        ({"properties": {"\x1f": INTEGER}}, r'{"\u001f": 1}', r'{"\u001F": "x"}'),
        ({"properties": {"a": {"const": "\0"}}}, r'{"a": "\u0000", "\\u0061": 1}', r'{"\u0061": "x"}'),
        (
            {"additionalProperties": INTEGER, "x-guidance": {"json_allow_general_unicode_escapes": True}},
            '{"a": 1}',
            r'{"\u0061": 1}',
        ),
        ({"minProperties": 2}, '{"a": {"a": "a", "b": ["a", "a"]}, "b": "\\"}"}', '{"a": 1, "a": 1}'),
        ({"items": {"minProperties": 2}}, '[{"": 1, "a": 1}, {"": 1, "a": 1}]', '[{"": {}, "": 1}]'),
        ({"exclusiveMinimum": 2**53} | INTEGER, str(2**53 + 999), str(2**53)),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.000001", "0"),
        ({"minimum": 1, "exclusiveMinimum": True, "allOf": [{"maximum": 1.5}]}, "1.001", "1"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0.5", "-0"),
        ({"minimum": 2**53 + 1} | INTEGER, str(2**53 + 999), str(2**53)),
        ({"maximum": 2**53 + 3} | INTEGER, str(2**53 - 999), str(2**53 + 4)),
        ({"minimum": 0.9762496122959341}, "0.97624961229595", "0.976249612295934"),
        ({"const": 3.141592653589793}, "3.141592653589793", "3.141592653589792"),
        ({"const": 10**18}, str(10**18), str(10**18 + 1)),
        ({"format": "date", "pattern": "^2"}, '"2024-02-29"', '"1996-02-29"'),
        ({"properties": {"enum": {"format": "date"}}}, '{"enum": "2000-02-29"}', '{"enum": "1900-02-29"}'),
        ({"const": {"format": "date"}}, '{"format": "date"}', "{}"),
        ({"format": "date-time"}, '"2024-02-29T23:59:59.5+01:00"', '"2023-02-29T00:00:00Z"'),
        ({"format": "time"}, '"12:00:59Z"', '"12:00:60Z"'),
        ({"format": "hostname"}, f'"{"a." * 126}a"', f'"{"a." * 127}a"'),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_llguidance_alone_would_let_through(either_vocabulary, schema, good, bad):
    machine = schema_machine(schema, *either_vocabulary)
    assert [can_produce(machine, good), machine.matches(good)] == [True, True]
    assert [can_produce(machine, bad), machine.matches(bad)] == [False, False]


def test_dates_are_those_of_the_calendar(either_vocabulary):
    machine = schema_machine({"format": "date"}, *either_vocabulary)
    days = [(2023, month, day) for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]
    for day in days + [(year, 2, last) for year in (0, 1, 4, 1900, *range(1996, 2025)) for last in (28, 29)]:
        try:
            exists = bool(datetime.date(*day))
        except ValueError:
            exists = False
        assert machine.matches('"{:04}-{:02}-{:02}"'.format(*day)) == exists, day
