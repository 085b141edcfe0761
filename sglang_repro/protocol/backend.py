"""What the language needs of anything that answers its calls."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from sglang_repro.protocol.clock import Clock, finished
from sglang_repro.protocol.errors import Unsupported
from sglang_repro.protocol.replies import Generation, OnProgress, Scores
from sglang_repro.protocol.requests import GenerateRequest, Message, ScoreRequest, Visual


class Backend(Protocol):
    """Bad input raises ValueError, and cancelling a future cancels its call. Three methods are optional."""

    clock: Clock = Clock()

    def submit_generate(self, request: GenerateRequest, on_progress: OnProgress = None) -> Future[Generation]:
        """`on_progress` gets the output so far as it grows; text is never taken back."""

    def submit_score(self, request: ScoreRequest) -> Future[Scores]: ...

    def render_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool) -> str:
        """A conversation in the model's chat template. Some take `tools` and `chat_template_kwargs` too."""
        raise Unsupported(f"{type(self).__name__} does not define render_chat, which roles need")

    def submit_hint(self, prefix: str, visuals: Sequence[Visual] = ()) -> Future[Any]:
        """Say that calls will start with this text. What that computes is charged to the first of them.

        It may also take a request's `origin` and `add_special_tokens`. Without the first, it hears only of
        prefixes in the plain namespace.
        """
        return finished()

    def end_program(self, program: str) -> None:
        """Say that no more calls will come with this `Origin.program`. It does not wait."""
        return
