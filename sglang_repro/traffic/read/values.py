"""Counts, times and block hashes, as logs write them."""

import hashlib
import math
import re
from array import array
from datetime import UTC, datetime
from typing import Any

from sglang_repro.traffic.requests import Blocks

UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# Since 1970, a number above each of these can only be in that unit.
_EPOCH_FROM = (("ns", 1e17), ("us", 1e14), ("ms", 1e11), ("s", 1e9))
MAX_PROMPT_TOKENS = 2**22
_GAPS = {"NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NaT", "<NA>", "NULL", "null", "None", "\\N"}


def is_gap(value: Any) -> bool:
    """Whether it stands for a missing value, as NaN or NULL does."""
    return value in _GAPS if isinstance(value, str) else value is None or value != value


def parse_count(value: Any, what: str) -> int | None:
    if value is None or (type(value) is int and 0 <= value <= MAX_PROMPT_TOKENS):
        return value
    if re.fullmatch(r"\d{1,3}([,\s]\d{3})+", text := str(value).strip()):
        text = re.sub(r"\D", "", text)
    # 1.000 may be a thousand.
    if not re.fullmatch(r"\d+(\.00?)?|\d(\.\d+)?[eE]\+?\d+", text) or float(text) % 1 > 0:
        raise ValueError(f"{what} must be a whole number")
    if float(text) > MAX_PROMPT_TOKENS:
        raise ValueError(f"{what} is over the limit of {MAX_PROMPT_TOKENS:,} tokens")
    return int(float(text))


def identifier(value: Any) -> str | None:
    """A data frame writes 12 as 12.0 in a column with gaps, such as that of parents."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip() or None


def parse_duration(value: Any, unit: str | None, what: str) -> float | None:
    if value is None:
        return None
    if (number := _number(value)) is None:
        raise ValueError(f"{what} must be a number")
    return max(0.0, number / UNITS[unit or "s"])


def parse_time(value: Any) -> tuple[float, bool]:
    """The number, and whether it was a date. Then it is in seconds."""
    if (number := _number(value)) is None:
        try:
            date = datetime.fromisoformat(str(value).strip().removesuffix(" UTC").replace("/", "-"))
        except ValueError:
            raise ValueError(
                "the time must be a number, or a date and time in ISO 8601, as in 2026-01-31 14:05:09"
            ) from None
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp(), True
    if isinstance(value, str) and re.fullmatch(r"\d[.]\d{1,6}E\+(09|1\d)", value.strip()):
        raise ValueError("a spreadsheet has rounded the time to a few digits; save it with all of them")
    return number, False


def unit_since_1970(time: float) -> str | None:
    """None if the number is too small to count from then."""
    return next((unit for unit, least in _EPOCH_FROM if time >= least), None)


def unit_in(name: str) -> str | None:
    """As in `offset_ms`, or `Timestamp (s)`."""
    found = re.search(rf"[\W_]({'|'.join(UNITS)})\W?$", name.lower())
    return found[1] if found else None


def parse_blocks(hashes: Any, size: int, tokens: int | None) -> Blocks:
    if not isinstance(hashes, list) or not size or len(hashes) * size > MAX_PROMPT_TOKENS:
        raise ValueError(f"hash_ids must be a list of hashes, for at most {MAX_PROMPT_TOKENS:,} tokens")
    tokens = size * len(hashes) if tokens is None else tokens
    if not max(0, size * (len(hashes) - 1)) < tokens <= size * (len(hashes) + 1):
        raise ValueError(
            f"{len(hashes)} blocks of {size} tokens do not make an input of {tokens}; "
            "give their size with --block-size, or workload.block_size"
        )
    try:
        return Blocks(array("q", hashes), size, tokens)
    except (TypeError, OverflowError):
        return Blocks(array("q", map(_as_id, hashes)), size, tokens)


def _as_id(name: Any) -> int:
    if isinstance(name, int) and -(2**63) <= name < 2**63:
        return name
    if re.fullmatch(r"-?\d{1,18}", digits := str(name).removesuffix(".0")):
        return int(digits)
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=7).digest())


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        raise ValueError("the time must be finite")
    return number
