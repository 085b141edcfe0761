"""A log as one sequence of requests in time order, each with its conversation, of which some are picked."""

import math
import pickle
import random
import weakref
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import chain, pairwise
from numbers import Real
from operator import attrgetter
from pathlib import Path
from tempfile import SpooledTemporaryFile

from sglang_repro.protocol import require_choice, require_integer
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.read.conversations import Conversations
from sglang_repro.traffic.read.formats.benchmarks import TAU_BENCH
from sglang_repro.traffic.read.log_files import files_in
from sglang_repro.traffic.read.reader import FIELDS, Reader
from sglang_repro.traffic.read.summary import CUT, ReadSummary, listed_names
from sglang_repro.traffic.read.values import UNITS
from sglang_repro.traffic.requests import Request

IN_MEMORY_BYTES = 2**22
GROUPS = ("model", "tenant", "conversation")
_VALUES = attrgetter(*(one.name for one in fields(Request)))
NO_TOOLS = "they have no tools; give their folder, or the file of tools too"
NO_TIME = "they have no time, and follow the request on the line before"
NO_REPLY = "the batch's output has no reply to them"


class _Spool:
    """Requests in a file that has no name, so that a log can be sorted, and read again, in little memory."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, request: Request) -> None:
        self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(_VALUES(request))))

    def __getitem__(self, index: int) -> Request:
        self._file.seek(self._ends[index])
        return Request(*pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index])))


@dataclass(frozen=True)
class Trace:
    path: Path | Sequence[Path]
    """Files or folders."""
    fields: Mapping[str, str | None] = field(default_factory=dict)
    since: float | None = None
    until: float | None = None
    """Both in seconds after the log's first request."""
    sample: float = 1
    """The share of whole conversations to keep."""
    seed: int = 0
    time_unit: str | None = None
    block_size: int | None = None
    by: str | None = None
    """What gives each request its `group`: one of GROUPS, or a path in its record."""

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping):
            raise ValueError(f"fields must map names to paths, not {self.fields!r}")
        for name in self.fields.keys() - set(FIELDS):
            raise ValueError(f"there is no field {name!r} to map; there are {', '.join(FIELDS)}")
        if not isinstance(self.sample, Real) or not 0 < self.sample <= 1:
            raise ValueError(f"sample must be above 0 and at most 1, not {self.sample}")
        for name in ("since", "until"):
            if not isinstance(getattr(self, name), Real | None):
                raise ValueError(f"{name} must be a number of seconds, not {getattr(self, name)!r}")
        if self.time_unit is not None:
            require_choice("time_unit", self.time_unit, UNITS)
        if self.block_size is not None:
            require_integer("the block size", self.block_size, 1)

    def __iter__(self) -> Iterator[Request]:
        """Conversations and tenants are numbered as they appear, and times count from the first request."""
        kept, _, lasts = self._read
        for index, is_last in enumerate(lasts):
            request = kept[index]
            request.is_last = bool(is_last)
            yield request

    @property
    def summary(self) -> ReadSummary:
        return self._read[1]

    @property
    def _paths(self) -> Sequence[Path]:
        return [self.path] if isinstance(self.path, Path) else self.path

    @cached_property
    def _read(self) -> tuple[_Spool, ReadSummary, bytearray]:
        summary, kept, lasts = ReadSummary(), _Spool(), bytearray()
        conversations: dict[str | None, int] = {}
        times = array("d")
        for request in with_progress(self._in_order(summary), "Sorting"):
            if self.by == "conversation":
                request.group = request.group or request.conversation
            if self._is_in_window(request) and self._is_sampled(request):
                lasts.append(True)
                if request.conversation in conversations:
                    lasts[conversations[request.conversation]] = False
                conversations[request.conversation] = len(kept)
                kept.append(request)
                summary.count(request)
                times.extend([] if request.time is None else [request.time])
        if not kept:
            is_narrowed = (self.since, self.until, self.sample) != (None, None, 1)
            causes = [*summary.skipped, *summary.odd, *summary.caveats]
            skipped = f"; left out are {'; '.join(causes)}" * bool(causes)
            why = " in that window or sample" if is_narrowed else skipped
            raise ValueError(f"{', '.join(map(str, self._paths))} has no requests{why}")
        summary.conversations = len(conversations)
        if (span_s := times[-1] - times[0] if times else None) == 0:
            summary.unitless.discard("time")
        summary.span_s = None if "time" in summary.unitless else span_s
        return kept, summary, lasts

    def _in_order(self, summary: ReadSummary) -> Iterator[Request]:
        paths = {**self.fields, **({} if self.by in (None, *GROUPS) else {"group": self.by})}
        reader, logged = Reader(paths, self.time_unit, self.block_size, summary), _Spool()
        files, others = files_in(self._paths)
        summary.files = len(files)
        order: list[tuple[float, int]] = []
        has_parents, untimed, asked = False, 0, Counter[str | None]()
        for file in files:
            times = [-math.inf]
            for request in with_progress(reader.requests_in(file), "Reading"):
                if self.by in GROUPS:  # Before names become numbers.
                    name = getattr(request, self.by)
                    request.group = name and name.replace("\0", f"{file.name}, record ")
                logged.append(request)
                asked[request.id] += 1
                times.append(times[-1] if request.time is None else request.time)
                has_parents, untimed = has_parents or bool(request.parent), untimed + (request.time is None)
            numbered = [(time, len(order) + at) for at, time in enumerate(times[1:])]
            is_newest_first = times[1:2] > times[-1:] and all(a >= b for a, b in pairwise(times[1:]))
            order += numbered[::-1] if is_newest_first else numbered
        records = summary.formats.total() + summary.skipped.total() + summary.odd.total()
        summary.require_few_odd(summary.odd.total() - summary.odd[CUT] * bool(logged), records)
        if others:
            summary.skipped[f"the files {listed_names({one.name for one in others})}"] = len(others)
        if self.since or self.until is not None:
            summary.require_unit("a time window", "time")
        for name in sorted(reader.unmatched):
            raise ValueError(f"no record has {paths[name]!r}, which was given for the field {name}")
        if 0 < untimed < len(logged):
            summary.caveats[NO_TIME] = untimed
        for name, replies in reader.replies.items():
            if len(replies) > asked[name]:  # A request that failed was tried again.
                replies[:] = filter(None, replies)
        order.sort(key=lambda one: one[0])
        requests = filter(None, (_joined(logged[index], reader, summary) for _, index in order))
        left = (one for replies in reader.replies.values() for one in replies if one)
        # Replies alone have the lengths. Beside their requests they would count each call twice.
        alone = [] if logged else sorted(left, key=lambda one: one.time or 0)
        yield from _placed(chain(requests, alone), Conversations(summary.caveats, has_parents))
        summary.skipped += Counter("replies that name no request" for _ in left)

    def _is_in_window(self, request: Request) -> bool:
        if (self.since, self.until) == (None, None):
            return True
        if request.time is None:
            raise ValueError(f"{request.place}: a time window needs each request's time")
        return (self.since or 0) <= request.time and (self.until is None or request.time < self.until)

    def _is_sampled(self, request: Request) -> bool:
        return self.sample == 1 or random.Random(f"{self.seed} {request.conversation}").random() < self.sample


def _joined(request: Request, reader: Reader, summary: ReadSummary) -> Request | None:
    """Adds what other files say of the request: a batch's reply, or the tools of a benchmark's domain.

    None if it failed. Batches may each use the same ids, so their replies are taken in turn.
    """
    if request.id and (replies := reader.replies.get(request.id)):
        if (reply := replies.pop(0)) is None:
            return None
        request.input_tokens, request.cached_tokens = reply.input_tokens, reply.cached_tokens
        request.written_tokens, request.long_written_tokens = reply.written_tokens, reply.long_written_tokens
        request.output_tokens = reply.output_tokens
    elif any(reader.replies):
        summary.caveats[NO_REPLY] += 1
    if request.messages and not request.tools and (reader.tools or TAU_BENCH.name in summary.formats):
        own = [file for file in reader.tools if Path(file).stem.rpartition("_")[2] in Path(request.file).stem]
        if len(files := own or list(reader.tools)) == 1:
            request.tools = reader.tools[files[0]]
        else:
            summary.caveats[NO_TOOLS] += 1
    return request


def _placed(requests: Iterator[Request], conversations: Conversations) -> Iterator[Request]:
    origin = None
    tenants: dict[str, str] = {}
    for request in requests:
        conversations.place(request)
        # Numbered, since a name could be recovered from its hash by guessing.
        request.tenant = request.tenant and tenants.setdefault(request.tenant, str(len(tenants) + 1))
        origin = request.time if origin is None else origin
        if request.time is not None and origin is not None:
            request.time -= origin
        yield request
