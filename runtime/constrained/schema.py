"""Reads a JSON Schema, and tightens or refuses the parts under which llguidance would allow too much."""

import json
import re
from contextlib import suppress
from decimal import Context, Decimal
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llguidance import LLMatcher

from sglang_repro.inputs.pattern import require_short_runs

MAX_SCHEMA_CHARACTERS = 262_144
EXACT_INTEGERS = 2**53
"""llguidance holds every number as a float."""

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_SAFE_DIGITS = Context(prec=14, Emin=-20)  # What follows 0 must not be 0 as a float.

# llguidance's own formats have a 29th of February in every year, a year 0, and a 61st second in every minute.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-"
    "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    f"|([0-9][0-9]{_FOURS}|{_FOURS}00)-02-29)"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_FORMATS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}[tT]{_TIME}"}
# Pydantic's, which it would check.
_FORMATS |= {
    f"uuid{n}": f"H{{8}}-H{{4}}-{n}H{{3}}-[89ab]H{{3}}-H{{12}}".replace("H", "[0-9a-f]") for n in "1345678"
}
# Any other format, such as `path` or `int32`, is only a note.
_STANDARD_FORMATS = re.compile(
    "duration|(idn-)?(email|hostname)|ipv[46]|[iu]ri(-reference)?|uri-template|uuid|(relative-)?json-pointer|regex"
)


def read_schema(text: str) -> dict[str, Any]:
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise ValueError(f"the json_schema has {len(text)} characters; the limit is {MAX_SCHEMA_CHARACTERS}")
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the json_schema is not valid: {error}") from None
    if not isinstance(schema := {} if schema is True else schema, dict):
        raise ValueError("the json_schema is not valid: it is not an object")
    schema.pop("x-guidance", None)  # It could ask that what is not implemented be ignored.
    try:
        _tighten(schema)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the json_schema is not supported: {error}") from None
    return schema


def _tighten(schema: Any) -> None:
    """Changes the schema in place, even under unknown keywords, since a `$ref` can point anywhere."""
    if isinstance(schema, list):
        for part in schema:
            _tighten(part)
    if not isinstance(schema, dict):
        return
    for key, value in schema.items():
        is_bound = key.lower().removeprefix("exclusive") in ("minimum", "maximum")
        if key == "const" or (key == "enum" and isinstance(value, list)):
            _require_exact(value)
        elif is_bound and type(value) in (int, float):
            is_exclusive = key.startswith("exclusive") or schema.get(f"exclusive{key.title()}") is True
            is_lower = key.endswith("inimum")
            # llguidance can write such a bound itself, as it writes 0 between 0 and 0.5.
            leaks = abs(value) >= EXACT_INTEGERS or (value % 1 == 0 and (value if is_lower else -value) >= 0)
            if not _is_exact(value) or (is_exclusive and leaks):
                inward = _SAFE_DIGITS.next_plus if is_lower else _SAFE_DIGITS.next_minus
                schema[key] = float(inward(_SAFE_DIGITS.create_decimal(value)))
        elif key in _BY_NAME and isinstance(value, dict):
            _tighten(list(value.values()))
        else:
            _tighten(value)
    names = schema.get("patternProperties")
    for pattern in [schema.get("pattern"), *(names if isinstance(names, dict) else ())]:
        if isinstance(pattern, str):
            with suppress(re.error):  # The dialects differ, and llguidance's is the one that counts.
                require_short_runs(_parser.parse(re.sub(r"\\[pPxu]\{[^}]*\}|(?<=\()\?<\w+>", ".", pattern)))
    if isinstance(name := schema.get("format"), str) and isinstance(others := schema.get("allOf", []), list):
        if name in _FORMATS:
            schema["allOf"] = [*others, {"pattern": f"^{_FORMATS[schema.pop('format')]}$"}]
        elif name == "hostname":
            schema["allOf"] = [*others, {"maxLength": 253}]
        elif not _STANDARD_FORMATS.fullmatch(name):
            del schema["format"]


def _require_exact(value: Any) -> None:
    if isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _require_exact(part)
    elif isinstance(value, int | float) and not _is_exact(value):
        raise ValueError(f"{value} has too many digits to be written exactly; make it a string")


def _is_exact(number: float) -> bool:
    if abs(number) < EXACT_INTEGERS and isinstance(number, int):
        return True
    # Its parser, which runs here only if there are overrides, can be off in a fraction's last digit.
    read = json.loads(LLMatcher.grammar_from_json_schema(json.dumps({"const": number}), overrides={}))
    is_kept = float(read["grammars"][0]["json_schema"]["const"]) == number
    return is_kept and (abs(number) < EXACT_INTEGERS or Decimal(repr(float(number))) == number)
