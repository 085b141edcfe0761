"""From logits to tokens and log-probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sglang_repro.protocol import TokenLogprob
from sglang_repro.runtime.scheduling.step import Draw, Reading, Readout

# Below this, dividing by the temperature would overflow, and sampling is greedy in effect.
GREEDY_TEMPERATURE = 1e-6
# Below this, one token mostly has all the weight, and the race over the vocabulary is not worth running.
NEARLY_GREEDY = 0.05
NO_CHANCE = 105  # e to the minus this is 0 in float32.
# A nucleus is nearly always this small, and sorting the whole vocabulary costs milliseconds.
LIKELY_NUCLEUS = 256
NOT_FINITE = "the model's logits are not finite; its weights may be damaged, or overflow in float16"


def read_logits(logits: Tensor, readouts: Sequence[Readout]) -> list[Reading]:
    """Answer each readout from its row of logits."""
    if not logits.amax(dim=1).isfinite().all():
        raise RuntimeError(NOT_FINITE)
    return [_read(row, readout) for row, readout in zip(logits, readouts, strict=True)]


def _read(logits: Tensor, readout: Readout) -> Reading:
    if readout.draw is not None and readout.draw.allowed is not None:
        mask = np.frombuffer(readout.draw.allowed, dtype=np.uint8)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(np.bool_)
        logits = torch.from_numpy(np.where(allowed, logits.numpy(), np.float32(-np.inf)))
    drawn = None if readout.draw is None else draw_token(logits, readout.draw)
    tokens = list(readout.targets)
    if drawn is not None and readout.alternatives is not None:
        tokens.append(drawn)
    if not tokens:
        return Reading(drawn)

    logprobs = logits.log_softmax(dim=0)
    alternatives: tuple[TokenLogprob, ...] = ()
    if readout.alternatives:
        values, likeliest = logprobs.topk(min(readout.alternatives, len(logprobs)))
        possible = values.isfinite()
        alternatives = tuple(map(TokenLogprob, likeliest[possible].tolist(), values[possible].tolist()))
    return Reading(
        drawn, tuple(TokenLogprob(token, logprobs[token].item(), alternatives) for token in tokens)
    )


def draw_token(logits: Tensor, draw: Draw) -> int:
    """Apply temperature, top-k and top-p, in that order, and pick a token."""
    if draw.temperature < GREEDY_TEMPERATURE:
        return int(logits.numpy().argmax())  # NumPy's is vectorised; torch's is many times slower.
    if draw.temperature < NEARLY_GREEDY:
        scores = logits.numpy()
        if len(rivals := np.flatnonzero(scores >= scores.max() - NO_CHANCE * draw.temperature)) == 1:
            return int(rivals[0])
    weights = ((logits - logits.max()) / draw.temperature).softmax(dim=0)
    speeds = weights / race_delays(weights, draw.seed)
    allowed = _allowed_tokens(weights, draw)
    return int(speeds.argmax() if allowed is None else allowed[speeds[allowed].argmax()])


def race_delays(like: Tensor, seed: int) -> Tensor:
    """Each token runs an exponential race at its own rate. Unlike a search in the cumulative sum, this
    changes its winner only at a near-tie when the logits differ by rounding, as they do from batch to batch.
    """
    delays = torch.empty_like(like).exponential_(generator=torch.Generator(like.device).manual_seed(seed))
    return delays.clamp_(min=torch.finfo(delays.dtype).tiny)


def _allowed_tokens(weights: Tensor, draw: Draw) -> Tensor | None:
    if 0 < draw.top_k < len(weights):
        top, tokens = weights.topk(draw.top_k)
        top = top / top.sum()
    elif draw.top_p < 1:
        top, tokens = weights.topk(min(LIKELY_NUCLEUS, len(weights)))
        if top.sum() < draw.top_p:
            top, tokens = weights.sort(descending=True)
    else:
        return None
    return tokens[: 1 + int((top.cumsum(dim=0) < draw.top_p).sum())]
