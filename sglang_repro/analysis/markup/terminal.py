"""Tables for a terminal, in which a user's text stays text."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from sglang_repro.analysis.markup.markdown import printable

UNWRAPPED = 600


def print_table(rows: list[dict[str, str]]) -> None:
    """Into a file or a pipe, no line is wrapped."""
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row.values()))
    Console(width=None if Console().is_terminal else UNWRAPPED).print(table)
