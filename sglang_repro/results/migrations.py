"""Brings what an earlier version stored up to today's record, in memory. A new format adds its step here."""

from sglang_repro.results.record import FORMAT, Answer, ErrorKind, Result

_KIND_BY_CLASS: dict[str, ErrorKind] = {"Unsupported": "unsupported", "BackendError": "backend"}


def migrated(result: Result) -> Result:
    if (found := result["format"]) > FORMAT:
        raise ValueError(f"it has format {found}, and this version reads up to {FORMAT}; upgrade")
    return result


def migrated_line(line: Answer) -> Answer:
    """Before errors had a kind, only their text told it."""
    if line["error"]:
        line.setdefault("error_kind", _KIND_BY_CLASS.get(line["error"].partition(":")[0], "other"))
    return line
