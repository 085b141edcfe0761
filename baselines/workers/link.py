"""A worker's end of the pipes to the harness, and the steps that all workers share."""

import asyncio
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from sglang_repro.protocol import (
    IMAGE_MARK,
    VIDEO_MARK,
    BackendError,
    GenerateRequest,
    Generation,
    OptionScore,
    ScoreRequest,
    Scores,
    TokenLogprob,
    Usage,
    common_prefix_length,
)

READY, FLUSH, CANCEL, HINT = "ready", "flush", "cancel", "hint"
# How long a worker that cannot add to a running batch waits for calls that are on their way.
GATHER_S = 0.01

Request = GenerateRequest | ScoreRequest


class Link:
    """Messages are (number, content) both ways."""

    def __init__(self, reading: int, writing: int) -> None:
        self._in, self._out = Connection(reading, writable=False), Connection(writing, readable=False)
        self._lock = threading.Lock()
        self.settings: dict[str, Any] = self._in.recv()

    def ready(self, version: str, dtype: str, **details: Any) -> None:
        self.reply(READY, (version, dtype, details))

    def receive(self, *, wait: bool, linger_s: float = 0) -> list[tuple[int, Any]]:
        messages = [self._in.recv()] if wait else []
        while self._in.poll(linger_s):
            messages.append(self._in.recv())
        return messages

    def backlog(self, flush: Callable[[], None]) -> Iterator[dict[int, Request]]:
        """The calls that wait, whenever there are some. The worker takes out those that it answers."""
        waiting: dict[int, Request] = {}
        while True:
            for number, content in self.receive(wait=not waiting, linger_s=GATHER_S):
                if content == FLUSH:
                    flush()
                    self.reply(number, None)
                elif content == CANCEL:
                    waiting.pop(number, None)
                else:
                    waiting[number] = content
            if waiting:
                yield waiting

    async def answer_concurrently(self, answer: Callable[[Any], Awaitable[Any]]) -> None:
        """Each message but a cancellation becomes a task."""

        async def run(number: int, content: Any) -> None:
            with self.failing(number):
                self.reply(number, await answer(content))
            tasks.pop(number, None)

        tasks: dict[int, asyncio.Task[None]] = {}
        while True:
            for number, content in await asyncio.to_thread(self.receive, wait=True):
                if content != CANCEL:
                    tasks[number] = asyncio.create_task(run(number, content))
                elif number in tasks:
                    tasks.pop(number).cancel()

    def reply(self, number: int | str, content: Any) -> None:
        with self._lock:
            self._out.send((number, content))

    @contextmanager
    def failing(self, *numbers: int) -> Iterator[None]:
        """An error fails these calls alone. Its class may not exist on the other side, so it goes as text."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            kind = ValueError if isinstance(error, ValueError) else BackendError
            for number in numbers:
                self.reply(number, kind(f"{type(error).__name__}: {str(error)[:500]}"))


def load_tokenizer(folder: str, **settings: Any) -> Any:
    """As inputs/tokenizer.py loads ours, so that every system gets the same token ids."""
    import transformers

    is_whole = Path(folder, "tokenizer.json").is_file()
    loader = transformers.PreTrainedTokenizerFast if is_whole else transformers.AutoTokenizer
    return loader.from_pretrained(folder, model_input_names=["input_ids", "attention_mask"], **settings)


def option_tokens(request: ScoreRequest, encode: Callable[..., list[int]]) -> list[tuple[list[int], int]]:
    """For each option: the tokens of context plus option, and where they depart from the context's."""
    context, *wholes = (
        encode(request.context + option, add_special_tokens=request.add_special_tokens)
        for option in ("", *request.options)
    )
    return [(whole, max(1, common_prefix_length(context, whole))) for whole in wholes]


def scores_of(
    options: Sequence[tuple[list[int], int]], logprobs: Iterable[Sequence[float]], cached: int | None = None
) -> Scores:
    """`logprobs` has those of each option's own tokens."""
    scores = (
        OptionScore(start, tuple(TokenLogprob(*pair) for pair in zip(whole[start:], own, strict=True)))
        for (whole, start), own in zip(options, logprobs, strict=True)
    )
    return Scores(tuple(scores), Usage(sum(len(whole) for whole, _ in options), cached, 0))


def continuation(tokenizer: Any, prompt_end: list[int], output: list[int]) -> str:
    """Decoded behind the prompt's end, or SentencePiece would drop a leading space."""
    whole, known = tokenizer.batch_decode([prompt_end + output, prompt_end], skip_special_tokens=True)
    return str(whole[len(known) :])


def reads_prompt(request: Request) -> bool:
    """As the check of quality asks: for the likeliest tokens at each place of a prompt, and no text."""
    return (
        isinstance(request, GenerateRequest)
        and isinstance(request.prompt, tuple)
        and (request.prompt_logprobs_from, request.sampling.max_new_tokens) == (0, 0)
    )


def prompt_reading(request: GenerateRequest, likeliest: Iterable[Iterable[tuple[int, float]]]) -> Generation:
    """From the tokens and log-probabilities at each place after the first."""
    tops = [(), *(tuple(TokenLogprob(*pair) for pair in top) for top in likeliest)]
    assert isinstance(request.prompt, tuple)
    entries = tuple(TokenLogprob(token, None, top) for token, top in zip(request.prompt, tops, strict=True))
    return Generation("", "length", Usage(len(entries), None, 0), prompt_logprobs=entries)


def likeliest_of(logits: Any, count: int) -> Iterable[Iterable[tuple[int, float]]]:
    """`logits` is a torch tensor with a row for each token of a prompt."""
    logprobs, tokens = logits[:-1].float().log_softmax(-1).topk(count)
    return map(zip, tokens.tolist(), logprobs.tolist())


def as_images(request: GenerateRequest) -> tuple[str, list[bytes]]:
    """The prompt with each video as a row of images, and the files of all its images."""
    text = str(request.prompt)
    for video in (visual for visual in request.visuals if visual.is_video):
        text = text.replace(VIDEO_MARK, IMAGE_MARK * len(video.frames), 1)
    return text, [frame for visual in request.visuals for frame in visual.frames]


def cut_at_stop(text: str, stops: Sequence[str], at_limit: bool) -> tuple[str, Literal["stop", "length"]]:
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)], "stop"
    return text, "length" if at_limit else "stop"
