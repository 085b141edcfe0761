"""Tables for a terminal, in which a user's text stays text."""

from rich import box
from rich.table import Table
from rich.text import Text

from sglang_repro.analysis.markup.markdown import printable


def rich_table(rows: list[dict[str, str]]) -> Table:
    table = Table(*rows[0], box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(Text(printable(text)) for text in row.values()))
    return table
