"""Whether an output keeps to what was asked of it. Some servers ignore the fields that they do not know."""

import json
import re
from contextlib import suppress
from typing import Any

import regex  # Unlike `re`, it can match the start of a pattern.

from sglang_repro.protocol import Generation, SamplingParams, Unsupported

IGNORED_CONSTRAINT = "the API ignored the regex or json_schema"
STARTS_AS_JSON = r'(?s)\s*([-0-9"{\[].*|true|false|null)\s*'


class IgnoredConstraint(Unsupported):
    """The output is no match of its regex or JSON Schema."""


def require_honoured(reply: Generation, sampling: SamplingParams) -> None:
    wrote = f"and wrote {reply.text[:200]!r}"
    if breaks_constraint(reply, sampling):
        raise IgnoredConstraint(f"{IGNORED_CONSTRAINT}, {wrote}")
    if sampling.is_constrained:  # A match may end early, or hold a stop.
        return
    least, count = min(sampling.min_new_tokens, sampling.max_new_tokens), reply.usage.output_tokens
    if reply.finish_reason == "stop" and count is not None and count < least:
        raise Unsupported(f"the API ignored min_tokens, {wrote}")
    with suppress(regex.error, TimeoutError):  # Before `min_tokens`, a match may stay.
        if not least and any(regex.search(stop, reply.text, timeout=1) for stop in sampling.stop_regex):
            raise Unsupported(f"the API did not cut its output at stop_regex, {wrote}")


def breaks_constraint(reply: Generation, sampling: SamplingParams) -> bool:
    """An output that reached its length limit need only be the start of a match, or of any JSON."""
    if not sampling.is_constrained:
        return False
    with suppress(re.error, regex.error, TimeoutError):  # Then there is no telling.
        if reply.finish_reason == "length":
            start = reply.text.rstrip("\ufffd")  # The cut may fall inside a character.
            return not regex.fullmatch(sampling.regex or STARTS_AS_JSON, start, partial=True, timeout=1)
        if sampling.regex is not None:
            return not re.fullmatch(sampling.regex, reply.text)
        return _breaks_schema(reply.text, json.loads(sampling.json_schema or "{}"))
    return False


def _breaks_schema(text: str, schema: Any) -> bool:
    from jsonschema import Draft202012Validator, SchemaError, validators  # Slow to import.
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    try:
        value = json.loads(text)
    except ValueError:
        return True
    with suppress(SchemaError, Unresolvable):
        (validator := validators.validator_for(schema, Draft202012Validator)).check_schema(schema)
        return not validator(schema, registry=Registry()).is_valid(value)  # So no `$ref` is fetched.
    return False
