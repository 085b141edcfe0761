"""The `s` of a running program."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar

from sglang_repro.lang.base_state import GATHER, SPLICE, State, variables_of
from sglang_repro.lang.interpreter import Environment, Interpreter, Variable, text_of
from sglang_repro.lang.ir import Expression, Gen, KeepThought, Select, variable_name
from sglang_repro.lang.seeds import Seeds
from sglang_repro.lang.settings import origin_with
from sglang_repro.lang.stream import Steps, Stream, all_or_first_failure
from sglang_repro.lang.streaming import LiveText, Slot, follow, thought_in
from sglang_repro.lang.transcript import spoken
from sglang_repro.protocol import Backend, GenerateRequest, Generation, Origin, finished

T = TypeVar("T")
_NO_CALL = Origin()
_BY_TOKEN = frozenset(["output_token_logprobs", "output_top_logprobs", "output_token_forced"])


@dataclass
class Family:
    """The states of one run."""

    members: list[ProgramState] = field(default_factory=list)
    cancelled_by: BaseException | None = None
    ended: Future[None] | None = None
    """Set if the program runs in the background. Other threads then wait for its end before they read."""
    thread: int | None = None


class ProgramState(State):
    """`+=` returns at once. Reading waits, and raises the error of a statement that failed."""

    _variables: dict[str, Slot]
    _returned: Any = None

    def __init__(self, environment: Environment, family: Family) -> None:
        super().__init__(environment.settings)
        self._interpreter = Interpreter(environment)
        self._environment, self._family = environment, family
        self._clock = environment.backend.clock
        self._stream = Stream()
        self._live = LiveText()
        self._seeds, self._last_turn = Seeds(), 0
        self._last: Future[Any] = finished()
        self._last_slot = Slot()
        self._failure_was_seen = False
        family.members.append(self)
        if family.cancelled_by is not None:
            self._stream.cancel(family.cancelled_by)

    def __getitem__(self, name: str) -> Any:
        return self._variable(name).value

    def __setitem__(self, name: str, value: Any) -> None:
        self._define(name, Slot(finished(Variable(value))))

    def __contains__(self, name: str) -> bool:
        self._wait_for_program()
        return name in self._variables

    def __str__(self) -> str:
        return f"ProgramState({self.error() or self.text()})"

    def get_meta_info(self, name: str) -> Any:
        return self._variable(name).meta_info

    @property
    def ret_value(self) -> Any:
        """What the program's function returned."""
        self._wait_for_program()
        return self._returned

    @property
    def backend(self) -> Backend:
        return self._environment.backend

    def send(self, request: GenerateRequest) -> Generation:
        """For the harness: makes one call, and leaves this state's text alone.

        The state supplies whatever its origin lacks.
        """
        own = {name: value for name, value in vars(request.origin).items() if value}
        if request.origin.program:
            own["turn"] = request.origin.turn
        request = replace(request, origin=replace(self._next_origin(self._settings), **own))
        reply = self._push(self._interpreter.send(request))
        self._clock.wait(reply)
        generation = reply.result()
        self._last = finished()  # A replay keeps thousands of states, and a reply holds its prompt's ids.
        return generation

    def text(self) -> str:
        self.sync()
        return self._interpreter.transcript.text()

    def messages(self) -> list[dict[str, str]]:
        self.sync()
        return spoken(self._interpreter.transcript.turns())

    def sync(self) -> None:
        """Wait for everything appended so far."""
        if (error := self.error()) is not None:
            raise error

    def error(self) -> BaseException | None:
        """Wait for everything appended so far, and return the failure if there was one."""
        self._wait_for_program()
        self._clock.wait(self._last)
        self._failure_was_seen |= self._stream.error is not None
        return self._stream.error

    def text_iter(self, var_name: str | None = None) -> Iterator[str]:
        """The text, or one variable's, in pieces. They come token by token if the run has `stream=True`."""
        for item in self._follow(var_name):
            if isinstance(item, Future):
                self._clock.wait(item)
            elif item.value:
                yield item.value

    async def text_async_iter(
        self, var_name: str | None = None, return_meta_data: bool = False
    ) -> AsyncIterator[Any]:
        listed = 0
        for item in self._follow(var_name):
            if isinstance(item, Future):
                await asyncio.wrap_future(item)
            elif item.value:
                meta_info = item.meta_info
                if getattr(self.backend, "incremental_streaming_output", False):
                    meta_info = meta_info | {key: meta_info[key][listed:] for key in _BY_TOKEN & {*meta_info}}
                    listed += len(meta_info.get("output_token_logprobs", ()))
                yield (item.value, meta_info) if return_meta_data else item.value

    def _append(self, statement: Expression) -> None:
        if isinstance(statement, KeepThought):
            slot = Slot(self._push(_thought(self._last_slot.result)), thought_of=self._last_slot)
        elif isinstance(statement, Gen) and statement.settings.get("n", 1) > 1:
            slot = self._sample(statement)
        else:
            slot = self._execute(statement)
        self._last_slot = slot
        if (name := variable_name(statement)) is not None:
            self._define(name, slot)

    def _execute(self, statement: Expression) -> Slot:
        origin = self._next_origin(statement.settings) if isinstance(statement, Gen | Select) else _NO_CALL
        if isinstance(statement, Gen):
            statement = self._seeded(statement)
        slot = Slot()
        watcher = partial(self._live.publish, slot) if self._environment.streams else None
        slot.result = self._push(self._interpreter.execute(statement, origin, watcher))
        return slot

    def _sample(self, gen: Gen) -> Slot:
        """A branch for each sample. The variable lists them, and the text goes on with the first."""
        one = replace(gen, settings={**gen.settings, "n": 1})
        samples = [branch._execute(one).result for branch in self._fork(gen.settings["n"])]
        self._push(self._interpreter.quote(samples[0], text_of(gen)))
        return Slot(self._push(_gather(samples)))

    def _next_origin(self, settings: Mapping[str, Any]) -> Origin:
        """Like seeds, turns are counted in the order of the program's text."""
        self._last_turn = next(self._environment.turns)
        return origin_with(settings, self._environment.program, self._last_turn)

    def _hint_origin(self) -> Origin:
        """A hint does not count as a turn."""
        return origin_with(self._settings, self._environment.program, self._last_turn)

    def _seeded(self, gen: Gen) -> Gen:
        """Seeds are drawn in the order of the program's text, since calls can end in any order."""
        if (seed := gen.settings.get("seed")) is None:
            return gen
        seed, self._seeds = self._seeds.draw(seed)
        return replace(gen, settings={**gen.settings, "seed": seed})

    def _fork(self, size: int) -> list[Self]:
        start = self._push(self._interpreter.fork(size, self._hint_origin()))
        branches = [type(self)(self._environment, self._family) for _ in range(size)]
        for branch in branches:
            branch._variables, branch._seeds = dict(self._variables), self._seeds
            branch._settings, branch._last_turn = self._settings, self._last_turn
            branch._push(branch._interpreter.start_from(start))
        return branches

    def _join(self, branches: Sequence[Self], mode: str) -> None:
        outcome = all_or_first_failure([branch._last for branch in branches])
        self._clock.wait(outcome)
        if (error := outcome.exception()) is not None:  # Before the parent has it, so that it can go on.
            for branch in branches:
                branch._failure_was_seen = True
            raise error
        self._join_later(branches, mode)
        self.sync()

    def _join_later(self, branches: Sequence[Self], mode: str) -> None:
        if mode == SPLICE:
            for branch in branches:  # What no call has computed, such as text that a branch ends with.
                branch._push(branch._interpreter.hint(branch._hint_origin()))
        outcome = all_or_first_failure([branch._last for branch in branches])
        continued = [branch._interpreter for branch in branches if mode != GATHER]
        self._push(self._interpreter.join(outcome, continued, mode == SPLICE))
        for name, slots in variables_of(branches).items():
            self._define(name, Slot(self._push(_gather([slot.result for slot in slots]))))

    def _push(self, steps: Steps[T]) -> Future[T]:
        self._last = done = self._stream.push(steps)
        if not self._environment.frontend.parallel:
            self._clock.wait(done)
        return done

    def _define(self, name: str, slot: Slot) -> None:
        super()._define(name, slot)
        self._live.announce()

    def _variable(self, name: str) -> Variable:
        if name not in self:
            self.sync()
            raise KeyError(f"the program has no variable {name!r}; it has {list(self._variables)}")
        result = self._variables[name].result
        self._clock.wait(result)
        self._failure_was_seen |= result.exception() is not None
        variable: Variable = result.result()
        return variable

    def _program_end(self) -> Future[None] | None:
        return None if self._family.thread == threading.get_ident() else self._family.ended

    def _wait_for_program(self) -> None:
        if (end := self._program_end()) is not None:
            self._clock.wait(end)

    def _follow(self, name: str | None) -> Iterator[Future[None] | Variable]:
        end = self._program_end() or self._last
        if name is None:
            return follow(self._live, end, lambda: Variable(self._live.text), lambda: Variable(self.text()))
        return self._follow_variable(name, end)

    def _follow_variable(self, name: str, end: Future[Any]) -> Iterator[Future[None] | Variable]:
        end.add_done_callback(self._live.announce)
        while (news := self._live.news()) and name not in self._variables and not end.done():
            yield news
        if name not in self._variables:
            self._variable(name)  # Raises.
        slot = self._variables[name]
        yield from follow(self._live, slot.result, slot.current, slot.result.result)


def _thought(call: Future[Variable]) -> Steps[Variable]:
    return thought_in((yield call))


def _gather(parts: Sequence[Future[Variable]]) -> Steps[Variable]:
    variables = []
    for part in parts:
        variables.append((yield part))
    return Variable([one.value for one in variables], [one.meta_info for one in variables])
