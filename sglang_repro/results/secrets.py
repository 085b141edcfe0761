"""Takes passwords and keys out of settings and messages, before those are stored or shown."""

import re
from typing import Any, TypeVar, cast

from sglang_repro.protocol.urls import without_credentials

T = TypeVar("T")

HIDDEN = "(hidden)"
_SECRET = r"(?:api|access|secret|private|subscription)[_-]?keys?|token|secret|password|passwd|credentials?"
# Hydra joins all of a run's overrides into `override_dirname`.
_SECRET_SETTING = re.compile(
    rf"(?i)(?:.*[_.-])?(?:{_SECRET}|auth|authorization|cookies?|headers|override_dirname)(?:\..*)?"
    r"|(?:.*\.)?key|(?-i:[A-Z\d_]+_KEY)"
)
_URL_SETTING = re.compile(r"(?i)(?:.*[_.-])?(?:url|proxy|endpoint)")
_OVERRIDE = re.compile(r"(?s)([+~]*)([\w.-]+)=(.*)")
# It ends before the punctuation that follows it, or before the next of a list.
_URL = re.compile(r"""(?i)\b[a-z][a-z\d+]{0,15}://\S*?(?=,["']?\w+://|["'),.;:]{0,4}(?:\s|$))""")
_IN_TEXT = re.compile(
    rf"""(?ix) ((?:{_SECRET}) = | --[\w-]{{0,32}}(?:{_SECRET})\ + | \bBearer\ +) (?:"[^"]*"|'[^']*'|[^\s"']+)
    | (?<![^\s/="']) [^\s/:@="']+ : [^\s/@]+ @ (?=[\w\[])  # A user and password, where the scheme is lost."""
)


def without_secrets(value: T, name: str = "") -> T:
    """Of text, or of settings to any depth. A setting is known for a secret by its `name`."""
    return cast(T, _cleaned(value, name))


def _cleaned(value: Any, name: str) -> Any:
    if value and value is not True and _SECRET_SETTING.fullmatch(name):
        return HIDDEN
    if isinstance(value, dict):
        return {key: _cleaned(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):  # In a command line, an option names what follows it.
        options = [one if str(one).startswith("--") and "=" not in one else "" for one in value]
        return list(map(_cleaned, value, ["", *options]))
    if not isinstance(value, str):
        return value
    if override := _OVERRIDE.fullmatch(value):
        sign, key, given = override.groups()
        given = HIDDEN if _names_a_secret(given) else given
        return f"{sign}{key}={_in_setting(given, key)}"
    return _in_setting(value, name)


def _names_a_secret(given: str) -> bool:
    """Whether an override's value is a dictionary with one."""
    return any(map(_SECRET_SETTING.fullmatch, re.findall(r"[{,]\s*([\w-]+)\s*:", given)))


def _in_setting(text: str, name: str) -> str:
    if _SECRET_SETTING.fullmatch(name):
        return HIDDEN
    if _URL_SETTING.fullmatch(name) and text != "???":  # That is Hydra's mark for a value that is missing.
        text = ",".join(map(without_credentials, re.split(r""",(?=["']?\w+://)""", text)))
    text = _URL.sub(lambda url: without_credentials(url[0]), text)
    return _IN_TEXT.sub(lambda found: found[1] + HIDDEN if found[1] else "", text)
