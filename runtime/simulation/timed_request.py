"""A request of token ids alone, for stepping a simulated core by hand, without text, threads or harness."""

from collections.abc import Sequence

from sglang_repro.protocol import SamplingParams
from sglang_repro.runtime.requests.request import Request
from sglang_repro.runtime.scheduling.schedule_batch import Chunk, SamplerOutput
from sglang_repro.runtime.scheduling.sequence import TokenSequence


class TimedRequest(Request[None]):
    """It notes when its first and last tokens came. Prompt and output must fit the pool together."""

    def __init__(self, prompt: list[int], outputs: int, sent_at: float) -> None:
        self.sequence = TokenSequence(prompt, SamplingParams(outputs, seed=0))
        super().__init__([self.sequence])
        self.sent_at, self.token_times = sent_at, list[float]()
        """The times of its first token and its last."""

    @property
    def plain_tokens(self) -> int:
        return self.sequence.outputs_left - 1 if self.token_times else 0

    def extend(self, tokens: list[int], times: Sequence[float]) -> None:
        self.sequence.tokens += tokens

    def process_output(
        self, sequence: TokenSequence, chunk: Chunk, outputs: list[SamplerOutput], now: float
    ) -> bool:
        if outputs:
            sequence.tokens.append(0)
            self.token_times[1:] = [now]
        return not sequence.outputs_left

    def reply(self) -> None:
        return None
