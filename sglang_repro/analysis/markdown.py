"""Tables for pull requests and repositories, in which a user's text stays text."""

import re
from collections.abc import Iterable, Sequence


def markdown_table(rows: Sequence[dict[str, str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(map(escaped, cells)) + " |\n"

    return line(rows[0]) + "|---" * len(rows[0]) + "|\n" + "".join(line(row.values()) for row in rows)


def escaped(text: str) -> str:
    return re.sub(r"([\\`*|<>\[\]@#$~&]|(?<!\w)_)", r"\\\1", " ".join(text.split()))
