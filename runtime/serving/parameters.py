"""A tool's parameters, where a call is not JSON and so only the schema can tell the text 7 from a number."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from itertools import islice
from operator import getitem
from types import NoneType
from typing import Any

Schema = Mapping[str, Any]

NOTES = {"$comment", "$defs", "$schema", "default", "definitions", "deprecated", "description", "examples"}
NOTES |= {"title"}
_MOST_ALTERNATIVES = 1024
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "boolean": (bool,),
    "null": (NoneType,),
    "number": (int, float),
    "integer": (int, float),
    "array": (list,),
    "object": (dict,),
}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """Schemas of which a value must fit one. Where it can, each has one type or one constant."""
    pending: list[Any] = [schema]
    found: list[Schema] = []
    for one in pending:
        if len(pending) > _MOST_ALTERNATIVES:  # A reference may lead back to itself.
            return [schema]
        rules = {key: one[key] for key in one if key not in NOTES} if isinstance(one, dict) else {}
        match rules:
            case {"$ref": str(pointer)} if len(rules) == 1 and (target := _target(pointer, root)):
                pending.append(target)
            case {"anyOf": list(ways)} if len(rules) == 1:
                pending += ways
            case {"type": list(kinds)}:
                pending += [rules | {"type": kind} for kind in kinds]
            case {"enum": list(values)} if rules.keys() <= {"enum", "type"}:
                kind = {"type": rules.get("type")}
                found += [{"const": value} for value in values if has_type_of(kind, value, root)]
            case _:
                found += [rules] if rules else [{"type": "string"}, {}] * (one is not False)
    return found


def is_plain_text(schema: Schema) -> bool:
    """A string of any other kind, such as one with a pattern, is generated as JSON, in its quotes."""
    is_free = schema.get("type") == "string" and schema.keys() <= {"type", "minLength", "maxLength"}
    return is_free or isinstance(schema.get("const"), str)


def has_type_of(schema: Schema, value: object, root: Schema) -> bool:
    pending: list[Any] = [schema]
    for one in islice(pending, _MOST_ALTERNATIVES):
        match one:
            case {"type": list(kinds)}:
                pending += [{"type": kind} for kind in kinds]
            case {"type": str(kind)} if kind in _TYPES:
                if type(value) in _TYPES[kind]:
                    return True
            case {"enum": list()} | {"const": _}:
                if type(value) in map(type, [one["const"]] if "const" in one else one["enum"]):
                    return True
            case {"$ref": str(pointer)}:
                pending.append(_target(pointer, root))
            case {"anyOf": list(ways)} | {"oneOf": list(ways)} | {"allOf": list(ways)}:
                pending += ways
            case _ if one != {"not": {}}:  # Which is how Zod says that a value may be left out.
                return True
    return False


def _target(pointer: str, root: Schema) -> Any:
    with suppress(LookupError, TypeError):
        return reduce(getitem, pointer.split("/")[1:], root) if pointer.startswith("#") else None
    return None
