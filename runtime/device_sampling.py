"""What sampling.py does, for a whole block of rows and without waiting for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sglang_repro.protocol import TokenLogprob
from sglang_repro.runtime.devices import CPU, upload
from sglang_repro.runtime.kernels.interface import Kernels
from sglang_repro.runtime.sampling import GREEDY_TEMPERATURE, NOT_FINITE, race_delays
from sglang_repro.runtime.scheduling.step import Draw, Reading, Readout


class DeviceReadings:
    def __init__(self, logits: Tensor, readouts: Sequence[Readout], kernels: Kernels[Any, Any]) -> None:
        self._readouts, device = readouts, logits.device
        results = {"is_finite": logits.amax(dim=1).isfinite().all()}
        draws = {row: readout.draw for row, readout in enumerate(readouts) if readout.draw}
        if masks := {row: draw.allowed for row, draw in draws.items() if draw.allowed is not None}:
            width = -(-logits.shape[1] // 8)
            allowed = np.full((len(logits), width), 0xFF, np.uint8)
            for row, mask in masks.items():
                allowed[row] = np.frombuffer(mask[:width].ljust(width, b"\0"), np.uint8)
            kernels.mask(logits, upload(allowed, device))

        self.drawn = results["drawn"] = logits.argmax(dim=1)
        if sampled := {row: draw for row, draw in draws.items() if draw.temperature >= GREEDY_TEMPERATURE}:
            rows = upload(np.array(list(sampled)), device)
            self.drawn[rows] = _sample(logits[rows], list(sampled.values()))

        if any(readout.targets or readout.alternatives is not None for readout in readouts):
            logprobs = logits.log_softmax(dim=1)
            pairs = [(row, token) for row, readout in enumerate(readouts) for token in readout.targets]
            rows, tokens = upload(np.array(pairs, np.int64).reshape(-1, 2), device).unbind(dim=1)
            results["targets"] = logprobs[rows, tokens]
            results["of_drawn"] = logprobs.gather(1, self.drawn[:, None])[:, 0]
            most = min(max(readout.alternatives or 0 for readout in readouts), logits.shape[1])
            results["top_values"], results["top_tokens"] = logprobs.topk(most)

        self._results = {name: tensor.to(CPU, non_blocking=True) for name, tensor in results.items()}
        self._arrived = None if device == CPU else torch.cuda.current_stream(device).record_event()

    def wait(self) -> list[Reading]:
        if self._arrived is not None:
            self._arrived.synchronize()
        results = {name: tensor.tolist() for name, tensor in self._results.items()}
        if not results["is_finite"]:
            raise RuntimeError(NOT_FINITE)
        of_targets, readings = iter(results.get("targets", ())), []
        for row, readout in enumerate(self._readouts):
            drawn = results["drawn"][row] if readout.draw else None
            entries = [(token, next(of_targets)) for token in readout.targets]
            if drawn is not None and readout.alternatives is not None:
                entries.append((drawn, results["of_drawn"][row]))
            top: tuple[TokenLogprob, ...] = ()
            if readout.alternatives:
                likeliest = list(map(TokenLogprob, results["top_tokens"][row], results["top_values"][row]))
                top = tuple(one for one in likeliest[: readout.alternatives] if one.logprob != -np.inf)
            readings.append(Reading(drawn, tuple(TokenLogprob(*entry, top) for entry in entries)))
        return readings


def _sample(logits: Tensor, draws: list[Draw]) -> Tensor:
    vocabulary = logits.shape[1]
    settings = [(d.temperature, d.top_k if d.top_k > 0 else vocabulary, d.top_p) for d in draws]
    temperature, top_k, top_p = upload(np.array(settings, np.float32), logits.device).split(1, dim=1)
    weights = ((logits - logits.amax(dim=1, keepdim=True)) / temperature).softmax(dim=1)
    speeds: Tensor = weights / torch.stack([race_delays(weights[0], draw.seed) for draw in draws])
    if all(draw.top_k < 0 and draw.top_p == 1 for draw in draws):
        return speeds.argmax(dim=1)
    tokens: Tensor
    ranked, tokens = weights.sort(dim=1, descending=True)
    ranked = ranked * (torch.arange(vocabulary, device=logits.device) < top_k)
    likelier = (ranked.cumsum(dim=1) - ranked) / ranked.sum(dim=1, keepdim=True)
    is_allowed = (ranked > 0) & ((likelier < top_p) | (top_p == 1))
    return tokens.gather(1, (speeds.gather(1, tokens) * is_allowed).argmax(dim=1, keepdim=True))[:, 0]
