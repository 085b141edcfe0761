"""Any server that speaks OpenAI's API, as a back end."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

from sglang_repro.lang.backends.constraints import require_honoured
from sglang_repro.lang.backends.http import Http, bearer, require_url
from sglang_repro.lang.backends.openai_dialect import NEUTRAL, RUNNING_COUNTS, Body, Dialect
from sglang_repro.lang.backends.openai_select import NO_ECHO, Prompt, echoed_tokens, score_ids, score_texts
from sglang_repro.lang.backends.openai_tokenizer import ServerTokenizer
from sglang_repro.lang.backends.openai_wire import (
    ReplyReader,
    conversation,
    plain_chat,
    read_usage,
    routing_fields,
    sampling_fields,
)
from sglang_repro.lang.backends.remote import HttpBackend
from sglang_repro.protocol import (
    EXTRA_SAMPLING,
    ORIGIN_TERMS,
    BackendError,
    GenerateRequest,
    Generation,
    Message,
    OnProgress,
    SamplingParams,
    ScoreRequest,
    Scores,
    Surplus,
    SystemInfo,
    TokenLogprob,
    Unsupported,
    Usage,
    refuse_extras,
    total_usage,
)
from sglang_repro.runtime import speculation

COUNTS = ("calls", "prompt_tokens", "output_tokens", "speculation_hits", "speculation_misses")
HONOURED = (*EXTRA_SAMPLING, *ORIGIN_TERMS)
NEVER_FLUSHED = "A server of your own is never flushed without system.flush_url, so its cache may be warm."
FLUSH_TIMEOUT_S = 60
TOOLS_AS_TEXT = "The server refuses tools, so they and their calls went as text."


@dataclass
class TokenUsage:
    """What has been billed since the last `reset`, under SGLang's names."""

    prompt_tokens: int = 0
    completion_tokens: int = 0

    def reset(self) -> None:
        self.prompt_tokens = self.completion_tokens = 0


class OpenAI(HttpBackend):
    """Text with roles goes to the chat route and other text to the completions route, unless `is_chat_model`
    says which. With `tokenizer`, a Hub name or folder, roles are laid out here by that model's chat template
    and go to the completions route, where `select` works too.

    `base_url` and `api_key` default to OPENAI_BASE_URL and OPENAI_API_KEY. It sends no hints, since each
    would be billed like any call. `flush_cache` posts to `flush_url`, and without one does nothing.
    """

    def __init__(
        self,
        model_name: str,
        is_chat_model: bool | None = None,
        *,
        tokenizer: str | None = None,
        stream: bool = False,
        base_url: str | None = None,
        api_key: str | None = None,
        default_headers: Mapping[str, str] | None = None,
        timeout: float = 600,
        max_retries: int = 2,
        flush_url: str | None = None,
    ) -> None:
        if flush_url is not None:
            require_url("flush_url", flush_url)
        self._flush_url = flush_url
        self._answered_as: str | None = None
        self._model, self._is_chat_model, self._always_streams = model_name, is_chat_model, stream
        self._tokenizer = None if tokenizer is None else ServerTokenizer(tokenizer)
        base_url = base_url or os.environ.get("OPENAI_BASE_URL")
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
        if not base_url and not api_key:
            raise ValueError("there is no API key: set OPENAI_API_KEY, or pass base_url for your own server")
        headers = {**bearer(api_key), **(default_headers or {})}
        http = Http(base_url or "https://api.openai.com/v1", headers, timeout, max_retries)
        self._dialect = Dialect(http)
        self._counts, self.token_usage = Counter[str](), TokenUsage()
        self._reports_usage, self._reports_hits = True, False
        super().__init__(http)

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        refuse_extras(request, "OpenAI's API", HONOURED)
        if request.prompt_logprobs_from is not None:
            raise Unsupported("logprob_start_len is not implemented for OpenAI's API")
        if request.visuals or self._is_chat(request.messages):
            return self._submit(self._chat(request, on_progress))
        prompt = request.prompt if isinstance(request.prompt, str) else list(request.prompt)
        if self._tokenizer is not None and isinstance(prompt, str):
            prompt = self._tokenizer.prompt(prompt, request.add_special_tokens)
        return self._submit(self._complete(request, prompt, on_progress))

    def submit_score(self, request: ScoreRequest) -> Future[Scores]:
        refuse_extras(request, "OpenAI's API", HONOURED)
        if request.visuals or self._is_chat(request.messages):
            raise Unsupported(
                "a chat API cannot score the choices of a select; if the server has a completions route, "
                "pass tokenizer= so that roles can go there"
            )
        echo = partial(self._echo, request)
        if self._tokenizer is None:
            return self._submit(score_texts(request, echo))
        context, *wholes = (
            self._tokenizer.encode(request.context + option, request.add_special_tokens)
            for option in ("", *request.options)
        )
        return self._submit(score_ids(context, wholes, echo))

    def render_chat(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """An API keeps its template to itself, so without a tokenizer this is only for people to read."""
        if self._tokenizer is not None:
            return self._tokenizer.chat_template.render(
                messages, add_generation_prompt, arguments=chat_template_kwargs
            )
        return plain_chat(messages, add_generation_prompt)

    def info(self) -> SystemInfo:
        warnings: tuple[str, ...] = () if self._flush_url else (NEVER_FLUSHED,)
        if unsent := [name for name in NEUTRAL if name in self._dialect.refused]:
            warnings += (f"The server refuses {', '.join(unsent)}, so any default of its own applies.",)
        warnings += (TOOLS_AS_TEXT,) * ("tools" in self._dialect.refused)
        details = {"cache": "flushed" if self._flush_url else "warm"}
        return SystemInfo(None, None, None, {"path": self._model}, details, warnings, in_process=False)

    def stats(self) -> dict[str, int]:
        """Calls that were made and made again, the tokens billed, and how speculation's guesses went."""
        counts = {name: self._counts[name] for name in COUNTS if self._reports_usage or "tokens" not in name}
        return counts | super().stats()

    def timings(self) -> dict[str, float]:
        return super().timings() | {"refusals": self._dialect.refusals_s}

    def flush_cache(self) -> None:
        if self._flush_url:
            self._submit(self._http.once("POST", self._flush_url, FLUSH_TIMEOUT_S)).result()

    def _is_chat(self, messages: Sequence[Message]) -> bool:
        needs_chat = bool(messages) and self._tokenizer is None
        if needs_chat and self._is_chat_model is False:
            raise Unsupported(
                "roles on the completions route need the model's chat template: pass tokenizer="
            )
        return bool(self._is_chat_model) or needs_chat

    async def _complete(self, request: GenerateRequest, sent: Prompt, on_progress: OnProgress) -> Generation:
        prompt, sampling = request.prompt, request.sampling
        body = {"prompt": sent, **routing_fields(request)}
        if isinstance(prompt, str) and speculation.applies_to(request):
            if request.surplus is not None:
                answer = speculation.answer_from(request.surplus, prompt, sampling)
                self._counts["speculation_misses" if answer is None else "speculation_hits"] += 1
                if answer is not None:
                    return answer
            if speculation.is_worth_trying(prompt, sampling):
                wide = speculation.widened(sampling, request.lookahead)
                reply = await self._call(body | {"logprobs": 0}, wide, None)
                if answer := speculation.answer_from(_surplus(prompt, reply, sampling), prompt, sampling):
                    return replace(answer, usage=reply.usage, speculated=False)
                plain = await self._call(body, sampling, on_progress)
                return replace(plain, usage=total_usage([reply.usage, plain.usage]))
        logprobs = {"logprobs": request.alternatives} if request.logprobs else {}
        return await self._call(body | logprobs, sampling, on_progress)

    async def _chat(self, request: GenerateRequest, on_progress: OnProgress) -> Generation:
        (body, reply_so_far), sampling = conversation(request), request.sampling
        body |= routing_fields(request)
        if not speculation.applies_to(request):
            if reply_so_far:
                raise Unsupported(
                    "a chat API cannot continue a reply; start the assistant's turn with the gen, "
                    "or let the program guess with num_api_spec_tokens"
                )
            logprobs = {"logprobs": True, "top_logprobs": request.alternatives} if request.logprobs else {}
            return await self._call(body | logprobs, sampling, on_progress)

        if request.surplus is not None:
            answer = speculation.reply_from(request.surplus, reply_so_far, sampling)
            self._counts["speculation_misses" if answer is None else "speculation_hits"] += 1
            if answer is not None:
                return answer
        wide = speculation.widened(
            sampling, request.lookahead * (len(reply_so_far) > 0 or bool(sampling.stop))
        )
        reply = await self._call(body, wide, None)
        answer = speculation.reply_from(_surplus("", reply, sampling), reply_so_far, sampling)
        if answer is None:
            raise BackendError(
                f"a chat API cannot continue a reply, and its own, {reply.text[:200]!r}, "
                f"does not start with the program's {reply_so_far[:200]!r}"
            )
        return replace(answer, usage=reply.usage, speculated=False)

    async def _call(
        self, body: dict[str, Any], sampling: SamplingParams, on_progress: OnProgress
    ) -> Generation:
        body = {"model": self._model} | body | sampling_fields(sampling)
        if self._always_streams or on_progress is not None:
            body |= {"stream": True, "stream_options": {"include_usage": True, RUNNING_COUNTS: True}}

        async def send(path: str, body: Body) -> Generation:
            reader = ReplyReader(self.clock.now())

            def on_event(event: Body, at: float) -> bool:
                has_moved = reader.add(event, at)
                if on_progress is not None and not reader.finish_reason:
                    on_progress(reader.generation(final=False))
                return has_moved

            if "stream" in body:
                await self._http.stream(path, body, on_event)
            else:
                reader.add(await self._http.json(path, body))
            reader.usage, self._answered_as = self._bill(reader.usage), reader.model
            require_honoured(generation := reader.generation(), sampling)
            return generation

        return await self._dialect.call(body, send)

    async def _echo(
        self, request: ScoreRequest, prompts: Sequence[Prompt]
    ) -> tuple[list[list[TokenLogprob]], Usage]:
        async def send(path: str, body: Body) -> tuple[list[list[TokenLogprob]], Usage]:
            reply, wrote_one = await self._http.json(path, body), body["max_tokens"] == 1
            usage = self._bill(read_usage(reply))
            choices = sorted(reply.get("choices") or [], key=lambda choice: choice.get("index", 0))
            if len(choices) != len(prompts):
                raise Unsupported(NO_ECHO)
            return list(map(partial(echoed_tokens, wrote_one=wrote_one), choices, prompts)), usage

        # With `logprobs` at 0, SGLang lists none of the prompt's.
        body = {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 1, "temperature": 0}
        return await self._dialect.call({"model": self._model} | body | routing_fields(request), send)

    def _bill(self, usage: Usage) -> Usage:
        """Counts a call. Once a server has reported cached tokens, a missing count means none."""
        self._reports_hits |= usage.cached_tokens is not None
        if self._reports_hits and usage.prompt_tokens is not None:
            usage = replace(usage, cached_tokens=usage.cached_tokens or 0)
        self._reports_usage &= usage.prompt_tokens is not None
        self.token_usage.prompt_tokens += usage.prompt_tokens or 0
        self.token_usage.completion_tokens += usage.output_tokens or 0
        self._counts.update(
            calls=1, prompt_tokens=usage.prompt_tokens or 0, output_tokens=usage.output_tokens or 0
        )
        return usage


def _surplus(prompt: str, reply: Generation, sampling: SamplingParams) -> Surplus:
    pieces = [token.text or "" for token in reply.output_logprobs]
    ends = tuple(accumulate(map(len, pieces))) if pieces and "".join(pieces) == reply.text else None
    return Surplus(prompt, reply.text, ends, reply.finish_reason == "stop", sampling)
