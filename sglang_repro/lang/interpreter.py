"""What each statement does to a state's text and variables."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

from sglang_repro.inputs.pattern import with_optional_space
from sglang_repro.lang import choices
from sglang_repro.lang.ir import Expression, Gen, Pause, ScopeBegin, ScopeEnd, Select, Text
from sglang_repro.lang.reasoning import THINK_TAGS, THOUGHT, thought_and_answer
from sglang_repro.lang.settings import Frontend, request_with
from sglang_repro.lang.stream import Steps, settled
from sglang_repro.lang.transcript import Edit, Generated, Template, Transcript
from sglang_repro.protocol import (
    Backend,
    CallRecord,
    GenerateRequest,
    Generation,
    Origin,
    ScoreRequest,
    Scores,
    Surplus,
    finished,
    generation_meta,
    off_engine_thread,
)

Reply = TypeVar("Reply", Generation, Scores)

_NUMBERS = {"int": r"-?[0-9]+", "float": r"-?[0-9]+(\.[0-9]+)?"}


@dataclass(frozen=True)
class Variable:
    value: Any
    meta_info: Any = field(default_factory=dict)


Watcher = Callable[[str, Variable], None]
"""Called with the whole text and a call's output, as they grow."""


@dataclass(frozen=True)
class Environment:
    """What the states of one run share."""

    backend: Backend
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The defaults of its calls."""
    frontend: Frontend = field(default_factory=Frontend)
    lookahead: int = 0
    streams: bool = False
    calls: list[CallRecord] | None = None
    """Where to record calls, for a measurement."""
    program: str | None = None
    """The run's name at the back end. Without one, the run is numbered."""
    turns: Iterator[int] = field(default_factory=count)

    @cached_property
    def template(self) -> Template:
        arguments = self.settings.get("chat_template_kwargs")
        render: Callable[..., str] = self.backend.render_chat
        render = partial(render, chat_template_kwargs=arguments) if arguments else render
        stated = getattr(self.backend, "chat_template", None)
        known = None if arguments or self.has_users_backend else stated
        return Template(render, known, getattr(stated, "takes_parts", False))

    def submit_hint(self, transcript: Transcript, origin: Origin) -> Future[Any]:
        optional = {"origin": origin, "add_special_tokens": transcript.adds_special_tokens}
        taken = {name: optional[name] for name in optional.keys() & self._hint_parameters}
        if not (prefix := transcript.text()) or (origin.namespace and "origin" not in taken):
            return finished()
        return self.backend.submit_hint(prefix, transcript.visuals, **taken)

    @cached_property
    def _hint_parameters(self) -> set[str]:
        return set(inspect.signature(self.backend.submit_hint).parameters)

    @cached_property
    def has_users_backend(self) -> bool:
        """Whether a call may run a user's code: their wrapper, their subclass, or a replaced method."""
        backend: Any = self.backend
        while type(backend).__module__.startswith("sglang_repro.") and hasattr(backend, "wrapped"):
            backend = backend.wrapped
        methods = ("submit_generate", "submit_score", "submit_hint", "render_chat")
        homes = [getattr(getattr(backend, name, None), "__globals__", {}).get("__name__") for name in methods]
        return not all(str(home).startswith("sglang_repro.") for home in [type(backend).__module__, *homes])


class Interpreter:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.transcript = Transcript(environment.template)
        self._backend = environment.backend
        self._own_edits: list[Edit] = []
        self._scopes: list[Transcript] = []
        self._surplus: Surplus | None = None

    def execute(
        self, statement: Expression, origin: Origin, watcher: Watcher | None
    ) -> Steps[Variable | None]:
        if isinstance(statement, Edit):
            self._apply(statement)
            return None
        yield from self._leave_engine()
        match statement:
            case ScopeBegin():
                self._scopes.append(replace(self.transcript))
            case ScopeEnd():
                return Variable(self.transcript.added_since(self._scopes.pop()))
            case Gen():
                return self._keep((yield from self._gen(statement, origin, watcher)), text_of(statement))
            case Select():
                return self._keep((yield from self._select(statement, origin, watcher)))
            case Pause(seconds) if seconds:
                yield self._backend.clock.after(seconds)
        return None

    def hint(self, origin: Origin) -> Steps[None]:
        """Have the text so far cached. It is only a hint: what goes wrong here, the calls will report."""
        yield from self._leave_engine()
        with suppress(ValueError):
            if self.environment.frontend.hint and not self.transcript.splices():
                yield settled(self.environment.submit_hint(self.transcript, origin))

    def fork(self, size: int, origin: Origin) -> Steps[Transcript]:
        if size > 1:
            yield from self.hint(origin)
        return replace(self.transcript)

    def start_from(self, fork: Future[Transcript]) -> Steps[None]:
        self.transcript = replace((yield fork))

    def join(self, ended: Future[None], continued: Sequence["Interpreter"], splices: bool) -> Steps[None]:
        """The first branch's text follows the same prefix as before, so the cache has it. The others' KV
        was computed for another context, and the next call computes theirs again, unless it may splice it.
        """
        yield ended
        if splices:
            yield from self._leave_engine()
        for branch in continued:
            before = self.transcript.text() if splices else ""
            for edit in list(branch._own_edits):
                self._apply(edit)
            if splices:
                self.transcript.note_splice(branch.transcript.text(), before)

    def quote(self, source: Future[Variable], kind: type[Text] = Text) -> Steps[None]:
        self._apply(kind(format((yield source).value)))

    def send(self, request: GenerateRequest) -> Steps[Generation]:
        return (yield from self._record(self._backend.submit_generate, request))

    def _leave_engine(self) -> Steps[None]:
        """Goes before any use of the back end. That is the only user's code that a statement can run, since
        texts and settings were made plain on the program's thread. Our own back ends are spared the switch.
        """
        if self.environment.has_users_backend and (left := off_engine_thread()) is not None:
            yield left

    def _keep(self, output: Variable, kind: type[Text] = Text) -> Variable:
        self._apply(kind(output.value))
        return output

    def _apply(self, edit: Edit) -> None:
        self.transcript.apply(edit)
        self._own_edits.append(edit)
        if not isinstance(edit, Text):
            self._surplus = None

    def _gen(self, gen: Gen, origin: Origin, watcher: Watcher | None) -> Steps[Variable]:
        environment, transcript, request = self.environment, self.transcript, request_with(gen.settings)
        is_answer = transcript.is_at_reply and text_of(gen) is Text and not gen.thinks_apart
        prompt = transcript.answer_prompt() if is_answer else transcript.text()
        request = replace(
            request,
            prompt=prompt,
            add_special_tokens=transcript.adds_special_tokens,
            messages=transcript.turns(),
            lookahead=environment.lookahead * environment.frontend.speculate,
            surplus=self._surplus,
            visuals=transcript.visuals,
            origin=origin,
            splices=transcript.splices(),
        )
        if gen.thinks_apart:
            parser = gen.reasoning_parser or getattr(self._backend, "reasoning_parser", None) or THINK_TAGS
            request = replace(request, reasoning_parser=parser)
        generate = partial(self._generate, number=_NUMBERS.get(gen.dtype or ""), watcher=watcher)
        lists_only_output = request.logprobs and request.prompt_logprobs_from is None
        if request.alternatives and not request.sampling.max_new_tokens and lists_only_output:
            # As in SGLang, this asks what would come next.
            one_token = replace(request, sampling=replace(request.sampling, max_new_tokens=1))
            return replace((yield from generate(one_token, "", watcher=None)), value="")
        space = ""
        if gen.dtype and prompt.endswith(" ") and prompt != " " and request.sampling.max_new_tokens:
            output = yield from generate(_healed(request, prompt, gen.dtype), " ")
            if output.value:  # Else it ended at the space, which some servers take for a number's stop.
                return output
        elif is_answer:
            prompt, sampling, space = environment.template.layout.healed(prompt, request.sampling)
            request = replace(request, prompt=prompt, sampling=sampling)
        return (yield from generate(request, space))

    def _generate(
        self, request: GenerateRequest, repeated: str, number: str | None, watcher: Watcher | None
    ) -> Steps[Variable]:
        """The output may start with `repeated`, which the state's text has already, and the prompt lacks.
        What follows a match of `number` is dropped.
        """
        is_parted_reply = request.reasoning_parser and self.transcript.role == "assistant"
        header = self.environment.template.layout.header if is_parted_reply else ""

        def output(generation: Generation) -> Variable:
            text, meta_info = generation.text, generation_meta(request, generation)
            if request.reasoning_parser:
                meta_info[THOUGHT], text = thought_and_answer(request, header, generation)
            text = text.removeprefix(repeated)
            return Variable(found[0] if number and (found := re.match(number, text)) else text, meta_info)

        on_progress = None
        if watcher is not None:
            watcher(before := f"{request.prompt}{repeated}", Variable(""))
            on_progress = partial(_report, watcher, before, output)
        generation = yield from self._record(self._backend.submit_generate, request, on_progress)
        self._surplus = generation.surplus
        return output(generation)

    def _select(self, select: Select, origin: Origin, watcher: Watcher | None) -> Steps[Variable]:
        self._surplus = None  # It shows what the model would write, not what the scores will pick.
        transcript = self.transcript
        bare = ScoreRequest(choices.NO_CONTEXT, select.choices, origin=origin)
        context, options = transcript.with_choices(select.choices)
        request = replace(
            bare,
            context=context,
            options=options,
            messages=transcript.turns(),
            visuals=transcript.visuals,
            splices=transcript.splices(),
            add_special_tokens=transcript.adds_special_tokens,
        )
        if watcher is not None:
            watcher(request.context, Variable(""))
        scores = yield from self._record(self._backend.submit_score, request)
        meta_info = {
            "normalized_prompt_logprobs": choices.means(scores),
            "input_token_logprobs": [[t.triple() for t in option.logprobs] for option in scores.options],
            "prompt_tokens": scores.usage.prompt_tokens,
            "cached_tokens": scores.usage.cached_tokens,
        }
        alone = None
        if select.rule == choices.UNCONDITIONAL:
            alone = yield from self._record(self._backend.submit_score, bare)
            meta_info["normalized_unconditional_prompt_logprobs"] = choices.means(alone)
        return Variable(select.choices[choices.winner(select.rule, scores, alone)], meta_info)

    def _record(
        self, submit: Callable[..., Future[Reply]], request: GenerateRequest | ScoreRequest, *more: Any
    ) -> Steps[Reply]:
        yield from self._leave_engine()
        started_at = self._backend.clock.now()
        reply: Reply = yield submit(request, *more)
        if self.environment.calls is not None:
            self.environment.calls.append(
                CallRecord(reply, started_at, self._backend.clock.now(), request.origin)
            )
        return reply


def text_of(gen: Gen) -> type[Text]:
    """An answer or a constrained output cannot hold a thought, so it is appended as plain text."""
    return Text if gen.thinks_apart or gen.settings.keys() & {"regex", "json_schema"} else Generated


def _healed(request: GenerateRequest, prompt: str, dtype: str) -> GenerateRequest:
    """Token healing: a space belongs to the token after it, so the model writes the prompt's last one itself.

    It is optional, or jump-forward would make a token of it again. Digits often do follow a lone space, so a
    number gets one more token.
    """
    sampling, turns = request.sampling, request.messages
    limit = sampling.max_new_tokens + (dtype in _NUMBERS)
    return replace(
        request,
        prompt=prompt[:-1],
        splices=tuple(splice for splice in request.splices if splice.end < len(prompt)),
        messages=(
            *turns[:-1],
            *({**turn, "content": turn["content"].removesuffix(" ")} for turn in turns[-1:]),
        ),
        sampling=replace(sampling, regex=with_optional_space(str(sampling.regex)), max_new_tokens=limit),
    )


def _report(watcher: Watcher, text: str, output: Callable[[Generation], Variable], reply: Generation) -> None:
    so_far = output(reply)
    watcher(text + so_far.value, so_far)
