"""The manual's tables of settings, from the typed configs that they describe."""

import ast
import inspect
import json
from dataclasses import fields, is_dataclass
from itertools import pairwise


def settings_table(config, shown=None):
    """A row for each field of a dataclass instance that has a docstring under it, with the instance's value
    as its default. A field without one is described by its own fields. `shown` replaces defaults by name.
    """
    rows = [
        f"| `{name}` | {(shown or {}).get(name, _default(value))} | {text} |"
        for name, value, text in _described(config, "")
    ]
    return "\n".join(["| Setting | Default | Meaning |", "|---|---|---|", *rows]) + "\n"


def _described(config, prefix):
    (definition,) = ast.parse(inspect.getsource(type(config))).body
    texts = {
        field.target.id: " ".join(after.value.value.split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    for name in (field.name for field in fields(config)):
        value = getattr(config, name)
        if name in texts:
            yield prefix + name, value, texts[name]
        elif is_dataclass(value):
            yield from _described(value, f"{prefix}{name}.")


def _default(value):
    if value is None or is_dataclass(value):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value, default=str)}`"
