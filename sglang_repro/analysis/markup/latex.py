"""Tables for a paper, in which a user's text stays text. They need the booktabs package."""

from collections.abc import Iterable, Sequence

from sglang_repro.analysis.markup.markdown import printable

SPELLED = str.maketrans(
    {
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
        **{mark: f"{{{mark}}}" for mark in "[]*"},  # After a row's end, these would be its arguments.
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
WRAPPED_FROM = 28


def latex_table(rows: Sequence[dict[str, str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(printable(" ".join(cell.split())).translate(SPELLED) for cell in cells) + r" \\"

    longest = [max(len(row[name]) for row in rows) for name in rows[0]]
    columns = "".join("l" if length < WRAPPED_FROM else "p{11em}" for length in longest)
    head = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(rows[0]), r"\midrule"]
    return "\n".join([*head, *(line(row.values()) for row in rows), r"\bottomrule", r"\end{tabular}", ""])
