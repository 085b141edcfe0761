"""Brings what an earlier version stored up to today's record, in memory. A new format adds its step here."""

import math
from copy import deepcopy
from typing import Any, cast

from sglang_repro.results.record import (
    FORMAT,
    Answer,
    ErrorKind,
    RepeatRecord,
    Result,
    Settings,
    Step,
    WarningKind,
)
from sglang_repro.results.secrets import without_secrets

_KIND_BY_CLASS: dict[str, ErrorKind] = {"Unsupported": "unsupported", "BackendError": "backend"}
_KIND_BY_WORDS: dict[str, WarningKind] = {
    ": unequal work.": "unequal work",
    "the system ignored the regex": "ignored constraint",
    "TTFT": "stream",
    "Latencies include": "retries",
    "Replicas lost": "retries",
    "time_cap cut": "time cap",
    "The client was the bottleneck": "client",
    "The probe of the ceilings": "ceilings",
}
_PRESETS_WITH_FLAG = {
    "is_own_engine": ("sglang", "sglang_plain", "simulated"),
    "is_simulated": ("simulated",),
}
_MAY_HAVE_SECRETS = ("config", "system", "model", "environment", "warnings", "reason")


def migrated(result: Result) -> Result:
    """Earlier versions stored a URL's password, and any key that was a setting."""
    if (found := result["format"]) > FORMAT:
        raise ValueError(f"it has format {found}, and this version reads up to {FORMAT}; upgrade")
    parts = cast(dict[str, Any], result)
    parts |= {name: without_secrets(parts[name]) for name in _MAY_HAVE_SECRETS if name in parts}
    for repeat in parts.get("repeats", ()):
        if repeat.pop("is_abridged", False):
            repeat |= {part: deepcopy(parts[part]) | repeat[part] for part in ("metrics", "counts")}
    return result


def system_flag(result: Result, flag: str) -> bool:
    """An older result tells it only by the name of its preset. So does a gap, whose system never started."""
    by_name = result["config"]["system"]["name"] in _PRESETS_WITH_FLAG[flag]
    return bool(result.get("system", {}).get(flag, by_name))


def warning_kinds(result: Result) -> list[WarningKind]:
    """Before warnings had a kind, only their text told it."""
    return result.get("warning_kinds") or [
        next((kind for words, kind in _KIND_BY_WORDS.items() if words in warning), "other")
        for warning in result.get("warnings", ())
    ]


def steps_of(repeat: RepeatRecord, config: Settings) -> list[Step]:
    """The rates that a repeat tried. An older result played the workload once, which counts as one."""
    if "steps" in repeat:
        return repeat["steps"]
    metrics: Any = repeat["metrics"]
    name, _, statistic = config["target"]["metric"].partition(".")
    counts = repeat["counts"]
    has_none = name == "tpot_s" and (counts["output_tokens"] or math.inf) <= counts.get("calls", 0)
    is_kept = has_none or (metrics[name][statistic] or math.inf) <= config["target"]["seconds"]
    verdict = "failures" if counts["failed"] else "ok" if is_kept else "target"
    verdict = verdict if repeat["complete"] else "cut short"
    return [cast(Step, {**metrics, "rate": config["rate"], "verdict": verdict})]


def migrated_line(line: Answer) -> Answer:
    """Before errors had a kind, only their text told it."""
    if line["error"]:
        line.setdefault("error_kind", _KIND_BY_CLASS.get(line["error"].partition(":")[0], "other"))
        line["error"] = without_secrets(line["error"])
    return line
