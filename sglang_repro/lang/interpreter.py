"""What each statement does to a program's text and variables."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

from sglang_repro.lang.ir import Expression, Gen, Select, Text
from sglang_repro.lang.stream import Steps
from sglang_repro.protocol import (
    Backend,
    CallRecord,
    GenerateRequest,
    Generation,
    SamplingParams,
    ScoreRequest,
    Scores,
    generation_meta,
)

Reply = TypeVar("Reply", Generation, Scores)


@dataclass(frozen=True)
class Variable:
    value: str
    meta_info: dict[str, Any]


@dataclass
class Interpreter:
    backend: Backend
    sampling: Mapping[str, Any]
    """The run's settings, for whatever a `gen` leaves out."""
    calls: list[CallRecord] = field(default_factory=list)
    text: str = ""

    def execute(self, statement: Expression) -> Steps[Variable | None]:
        match statement:
            case Text(text):
                self.text += text
                return None
            case Gen():
                variable = yield from self._gen(statement)
            case Select():
                variable = yield from self._select(statement)
        self.text += variable.value
        return variable

    def _gen(self, gen: Gen) -> Steps[Variable]:
        sampling = SamplingParams.from_dict({**self.sampling, **gen.settings})
        request = GenerateRequest(self.text, sampling, gen.return_logprob)
        started_at = self.backend.clock.now()
        generation = yield from self._record(started_at, self.backend.submit_generate(request))
        return Variable(generation.text, generation_meta(request, generation))

    def _select(self, select: Select) -> Steps[Variable]:
        request = ScoreRequest(self.text, select.choices)
        started_at = self.backend.clock.now()
        scores = yield from self._record(started_at, self.backend.submit_score(request))
        means = [fmean(token.logprob for token in option.logprobs) for option in scores.options]
        meta_info = {
            "normalized_prompt_logprobs": means,
            "input_token_logprobs": [
                [token.triple() for token in option.logprobs] for option in scores.options
            ],
            "prompt_tokens": scores.usage.prompt_tokens,
            "cached_tokens": scores.usage.cached_tokens,
        }
        return Variable(select.choices[means.index(max(means))], meta_info)

    def _record(self, started_at: float, call: Future[Reply]) -> Steps[Reply]:
        reply: Reply = yield call
        self.calls.append(CallRecord(reply, started_at, self.backend.clock.now()))
        return reply
