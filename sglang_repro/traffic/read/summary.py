"""What was read of a log, and what was not. A misread shows here."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sglang_repro.traffic.requests import Request

MOST_NAMES, LONGEST_NAME = 16, 40
ONE_ODD_IN, CUT = 10, "the last line is cut short"
# Ratios of two counts of tokens. Tokenizers and templates account for less.
MOST_APART, MOST_APART_ESTIMATED = 1.5, 2
TEMPLATE_TOKENS = 64  # What ours may add to each prompt, such as a default system prompt.


@dataclass
class ReadSummary:
    formats: Counter[str] = field(default_factory=Counter)
    files: int = 0
    requests: int = 0
    conversations: int = 0
    span_s: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    """Both by the log's own counts, where it has them."""
    caches: set[tuple[str | None, ...]] = field(default_factory=set)
    without_prompt: int = 0
    ignored_fields: set[str] = field(default_factory=set)
    skipped: Counter[str] = field(default_factory=Counter)
    odd: Counter[str] = field(default_factory=Counter)
    """The records that could not be read and were passed over, by cause."""
    first_odd: dict[str, str] = field(default_factory=dict)
    """Where each cause is first met."""
    unitless: set[str] = field(default_factory=set)
    """The fields whose numbers are times in a unit that nothing states. They are held as if in seconds."""
    caveats: Counter[str] = field(default_factory=Counter)
    """For each caveat, the number of requests that it applies to."""

    @property
    def has_several_caches(self) -> bool:
        """By models or salts."""
        return len({cache[:2] for cache in self.caches}) > 1

    def count_odd(self, cause: str, place: str) -> None:
        self.odd[cause] += 1
        self.first_odd.setdefault(cause, place)

    def require_few_odd(self, odd: int, records: int) -> None:
        if odd * ONE_ODD_IN > records:
            cause = max(self.odd, key=lambda cause: (cause != CUT, self.odd[cause]))
            raise ValueError(
                f"{self.first_odd[cause]}: {cause} "
                f"({odd:,} of {plural(records, 'record')} cannot be read, which is over 1 in {ONE_ODD_IN})"
            )

    def require_unit(self, answer: str, *fields: str) -> None:
        if self.unitless.intersection(fields):
            raise ValueError(
                f"{answer} depends on the unit of the log's times, which it does not state; give s, ms, us "
                "or ns with --time-unit or workload.time_unit. If a spreadsheet has turned dates into "
                "numbers of days, save them as ISO 8601"
            )

    def count(self, request: Request) -> None:
        self.requests += 1
        self.input_tokens += request.input_tokens or 0
        self.output_tokens += request.output_tokens or 0
        if request.has_prompt:
            self.caches.add(request.cache)
        else:
            self.without_prompt += 1

    def warnings(self) -> list[str]:
        """They are stored with results, so they hold nothing of the log."""
        odd = [f"{plural(self.odd.total(), 'record')} passed over as unreadable"] * bool(self.odd)
        return [*odd, *(f"{plural(n, 'request')}: {caveat}" for caveat, n in self.caveats.items())]

    def lines(self) -> Iterator[str]:
        span = "no times" if self.span_s is None else f"over {duration(self.span_s)}"
        span = "with times in no stated unit" if "time" in self.unitless else span
        counts = f"{plural(self.requests, 'request')} in {plural(self.conversations, 'conversation')}"
        yield f"Read {plural(self.files, 'file')} as {' and '.join(self.formats)}: {counts}, {span}."
        if self.ignored_fields:
            yield f"  Fields ignored: {listed_names(self.ignored_fields)}."
        if self.skipped:
            yield f"  Skipped: {', '.join(f'{what} ({n:,})' for what, n in self.skipped.items())}."
        for cause, n in self.odd.most_common(MOST_NAMES):
            place = Path(self.first_odd[cause]).name
            yield f"  Passed over {plural(n, 'record')}, first at {place}: {cause}."
        if len(self.caches) > 1:
            yield f"  {len(self.caches):,} caches, counted apart by model, cache_salt and scope of hashes."
        if self.without_prompt:
            yield f"  Lengths only, and nothing on prefixes: {plural(self.without_prompt, 'request')}."

    def as_json(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "caveats"}
        sets = {name: sorted(kept[name]) for name in ("ignored_fields", "unitless")}
        return kept | sets | {"caches": len(self.caches), "odd_records": self.odd.total()}


@dataclass
class TokenCheck:
    """Our count of prompt tokens against the log's own, over the requests that have both."""

    is_estimate: bool = False
    ours: int = 0
    logged: int = 0
    requests: int = 0

    def add(self, ours: int, logged: int) -> None:
        self.ours, self.logged = self.ours + ours, self.logged + logged
        self.requests += 1

    def __str__(self) -> str:
        about = "about " * self.is_estimate
        return f"{about}{self.ours:,} prompt tokens by our count, and {self.logged:,} by the log's"

    def warnings(self) -> list[str]:
        most = MOST_APART_ESTIMATED if self.is_estimate else MOST_APART
        if self.logged / most <= self.ours <= most * self.logged + TEMPLATE_TOKENS * self.requests:
            return []
        return [f"{self}. Part of the prompts may be missing or misread, or its model has another tokenizer"]


def plural(count: int, thing: str) -> str:
    return f"{count:,} {thing}" + "s" * (count != 1)


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{round(seconds / size, 3):.4g} {unit}"


def listed_names(found: Iterable[str]) -> str:
    """Escaped, so that a log's control characters never reach the terminal."""
    shown = [repr(name[:LONGEST_NAME])[1:-1] for name in sorted(found)]
    return ", ".join(shown[:MOST_NAMES]) + f" and {len(shown) - MOST_NAMES} more" * (len(shown) > MOST_NAMES)
