"""Conversations that the engine remembers, so that a turn sends only what is new.

A session holds text and no KV. Each turn becomes an ordinary request for the whole text, which finds its
start in the prefix cache. So a session that nobody closes takes nothing from the pool.
"""

import math
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple
from weakref import WeakSet

from cachetools import TTLCache

from sglang_repro.inputs.tokenizer import Tokenizer
from sglang_repro.protocol import (
    Busy,
    GenerateRequest,
    Generation,
    OnProgress,
    SessionTurn,
    Unsupported,
    Visual,
    reasoning_parser,
    without_neutral,
)
from sglang_repro.runtime.requests.generate import text_tokens

IDLE_S = 3600
MAX_SESSIONS, ALL_BYTES, SESSION_BYTES = 4096, 2**29, 2**25
MAX_ID_LENGTH = 256

Prompt = str | tuple[int, ...]


def session_turn(params: Any) -> SessionTurn | None:
    if params is None:
        return None
    if not isinstance(params, Mapping) or params.get("id") is None:
        raise ValueError('session_params must be a dict with the "id" that open_session gave')
    given = without_neutral(params, {"offset": 0, "replace": False, "drop_previous_output": False})
    for name in given.keys() - {"id", "rid"}:
        raise ValueError(f"unknown session parameter {name!r}; there are id, rid")
    return SessionTurn(**given)


class History(NamedTuple):
    """All up to the end of one reply. It shares its pieces with the histories before and after it."""

    pieces: tuple[Prompt, ...] = ()
    """Texts, until a turn gives token ids. From then on all are ids."""
    visuals: tuple[Visual, ...] = ()
    turns: int = 0
    lora_path: str | None = None
    add_special_tokens: bool = True

    def whole(self) -> Prompt:
        texts = [piece for piece in self.pieces if isinstance(piece, str)]
        ids = (piece for piece in self.pieces if not isinstance(piece, str))
        return "".join(texts) or tuple(chain.from_iterable(ids)) or ""

    def plus(self, piece: Prompt) -> "History":
        return self._replace(pieces=(*self.pieces, piece)) if piece else self


class Reply(Future[Generation]):
    """A future that stores its reply in the session before it wakes a caller, who may send the next turn."""

    def __init__(self, asked: GenerateRequest, remember: Callable[[Generation], None]) -> None:
        super().__init__()
        self.id, self.asked, self._remember = uuid.uuid4().hex, asked, remember

    def set_result(self, result: Generation) -> None:
        self._remember(named := replace(result, id=self.id))
        super().set_result(named)

    def naming(self, on_progress: OnProgress) -> OnProgress:
        return None if on_progress is None else lambda so_far: on_progress(replace(so_far, id=self.id))


@dataclass
class Session:
    replies: dict[str, History] = field(default_factory=dict)
    """By id, in the order in which they ended."""
    turns: WeakSet[Reply] = field(default_factory=WeakSet)
    """Held weakly, so that a turn that was dropped before it ran does not block the next."""
    cache_salt: str | None = None
    size: int = 0
    """In bytes, roughly."""
    _holders: Counter[int] = field(default_factory=Counter)

    @property
    def running(self) -> list[GenerateRequest]:
        return [turn.asked for turn in self.turns if not turn.done()]

    @property
    def is_new(self) -> bool:
        return not (self.replies or self.running)

    def add(self, rid: str, history: History) -> None:
        self.replies[rid] = history
        self._count(history, 1)
        self.shrink(SESSION_BYTES)

    def shrink(self, size: int) -> None:
        """Drop the oldest branch points. The last reply always stays."""
        while self.size > size and len(self.replies) > 1:
            self._count(self.replies.pop(next(iter(self.replies))), -1)

    def _count(self, history: History, change: int) -> None:
        parts: list[Prompt | Visual] = [*history.pieces, *history.visuals]
        self.size += change * (256 + 8 * len(parts))
        for part in parts:
            before = self._holders.pop(id(part), 0)
            if before + change:
                self._holders[id(part)] = before + change
            if 0 in (before, before + change):
                self.size += change * _size(part)


def _size(part: Prompt | Visual) -> int:
    if isinstance(part, Visual):
        return sum(map(len, part.frames))
    return sys.getsizeof(part) if isinstance(part, str) else 40 * len(part)


class Sessions:
    """A session ends only by being closed or left idle. When room runs out, it is newcomers who wait."""

    def __init__(self, tokenizer: Tokenizer, now: Callable[[], float]) -> None:
        self._tokenizer, self._lock = tokenizer, threading.Lock()
        self._open: TTLCache[str, Session] = TTLCache(math.inf, IDLE_S, now)

    def open(self, name: str | None) -> str:
        name = uuid.uuid4().hex if name is None else name
        if not isinstance(name, str) or not 0 < len(name) <= MAX_ID_LENGTH:
            raise ValueError(f"a session's id must be a string of 1 to {MAX_ID_LENGTH} characters")
        with self._lock:
            if name in self._open:
                raise ValueError(f"session {name!r} is open already")
            if len(self._open) >= MAX_SESSIONS:
                raise Busy(f"{MAX_SESSIONS:,} sessions are open, which is the limit")
            self._open[name] = Session()
        return name

    def close(self, name: str, cache_salt: str | None) -> None:
        with self._lock:
            self._find(name, cache_salt)
            self._open.pop(name, None)

    def continued(self, request: GenerateRequest, turn: SessionTurn) -> tuple[GenerateRequest, Reply]:
        """The request for the whole text, and the future to answer it in. Cancel that if it never runs."""
        if request.splices:
            raise Unsupported("a turn of a session cannot splice KV")

        def remember(generation: Generation) -> None:
            history = asked.plus(self._written(whole, generation))
            with self._lock:
                session.add(str(generation.id), history)

        with self._lock:
            session = self._find(turn.id, request.origin.cache_salt)
            before = self._before(session, request, turn)
            self._make_room(session)
            self._open[turn.id] = session  # This restarts its idle time.
            if session.is_new:
                session.cache_salt = request.origin.cache_salt
            session.turns.add(reply := Reply(request, remember))
        try:
            asked = self._with_turn(before, request)
        except BaseException:
            reply.cancel()
            raise
        origin = replace(request.origin, lora_path=asked.lora_path, cache_salt=session.cache_salt)
        whole = replace(
            request,
            prompt=asked.whole(),
            visuals=asked.visuals,
            origin=replace(origin, program=turn.id, turn=before.turns) if origin.program is None else origin,
            add_special_tokens=asked.add_special_tokens,
            session=None,
        )
        return whole, reply

    def _find(self, name: str, cache_salt: str | None) -> Session:
        if not isinstance(name, str) or (session := self._open.get(name)) is None:
            raise ValueError(f"there is no session {name!r}: it was never opened, is closed, or has expired")
        if not session.is_new and cache_salt not in (None, session.cache_salt):
            raise ValueError(f"session {name!r} began under another cache_salt")
        return session

    def _before(self, session: Session, request: GenerateRequest, turn: SessionTurn) -> History:
        reads_history = request.prompt_logprobs_from is not None and not session.is_new
        if reads_history and request.origin.cache_salt != session.cache_salt:
            raise ValueError(f"the prompt's log-probabilities in session {turn.id!r} need its cache_salt")
        if turn.rid is not None:
            if not (isinstance(turn.rid, str) and turn.rid in session.replies):
                raise ValueError(f"session {turn.id!r} has no finished reply {turn.rid!r}, or no longer")
            return session.replies[turn.rid]
        # The `n` samples of one prompt are one turn.
        if any(other.session is not turn or other.prompt != request.prompt for other in session.running):
            raise ValueError(f"session {turn.id!r} has a turn running; wait for it, or branch with rid")
        first = History(add_special_tokens=request.add_special_tokens)
        return next(reversed(session.replies.values()), first)

    def _make_room(self, session: Session) -> None:
        """Drop old branch points to meet `ALL_BYTES`, from the least recently used sessions first."""
        sessions = list(self._open.values())
        excess = sum(one.size for one in sessions) - ALL_BYTES
        for one in sessions if excess > 0 else ():
            size = one.size
            one.shrink(size - excess)
            excess -= size - one.size
        # Those that have begun may go on to twice the limit.
        if excess > (0 if session.is_new else ALL_BYTES):
            raise Busy("the open sessions have no room for more text; close some")

    def _with_turn(self, before: History, request: GenerateRequest) -> History:
        new, has_ids = request.prompt, any(not isinstance(piece, str) for piece in before.pieces[:1])
        if isinstance(new, str) and has_ids:
            new = tuple(self._tokenizer.encode_piece(new))
        elif new and not isinstance(new, str) and isinstance(text := before.whole(), str) and text:
            before = before._replace(pieces=(tuple(self._tokenizer.encode(text, before.add_special_tokens)),))
        return before.plus(new)._replace(
            visuals=before.visuals + request.visuals,
            turns=before.turns + 1,
            lora_path=before.lora_path if request.origin.lora_path is None else request.origin.lora_path,
        )

    def _written(self, request: GenerateRequest, reply: Generation) -> Prompt:
        output, text = reply.output_ids or (), reply.text
        if not isinstance(request.prompt, str):
            return output
        if request.reasoning_parser is None:
            return text
        # The thinking and its tags stay, as they were written. Decoded alone, they could lose a first space.
        end = text_tokens(list(reply.prompt_ids or ()))
        lead, led = (self._tokenizer.decode(ids, specials=True) for ids in (end, [*end, *output]))
        written, thinking = led[len(lead) :], reply.reasoning
        thought, tag, rest = written.partition(reasoning_parser(request.reasoning_parser).end)
        if tag and not reply.is_thinking and (thinking or not text or not written.startswith(text)):
            return thought + tag + rest.removesuffix(rest.lstrip()) + text.lstrip()
        return thought.rpartition(thinking)[0] + thinking + text if thinking else text
