"""What a forward pass would take: its operators on one rank of a card, and the engine's overheads."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from sglang_repro.inputs.devices import CPU
from sglang_repro.inputs.engine_rules import engine_file
from sglang_repro.inputs.layer_cache import UNBOUNDED
from sglang_repro.inputs.mixers import Attention, LatentAttention, Mixer, Recurrence, pairs_within
from sglang_repro.protocol import Ceilings
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.profiling.roofline import Demand, measure_ceilings
from sglang_repro.runtime.scheduling.schedule_batch import Chunk
from sglang_repro.runtime.simulation import operators
from sglang_repro.runtime.simulation.cards import PRECISIONS, Card, Kernel
from sglang_repro.runtime.worker.threads import default_threads

# Of the compute and bandwidth that a CPU's probe finds. Fitted to +experiment=shapes, on Zen 3 and on AMX.
CPU_SHARES = {"float32": (0.85, 0.73), "bfloat16": (0.3, 0.56)}
CPU_STEP_S, CPU_SEQUENCE_S = 1e-3, 1e-4
# Norms, activations, sampling and copies to the host were not timed. They are taken to move these bytes,
# for each number of the residual stream in a layer, of a product's output, and of the logits.
STREAM_BYTES, OUTPUT_BYTES, LOGIT_BYTES = 16, 3, 12
COPY_SHARE = 0.7


class Overheads(NamedTuple):
    """What an engine adds to its kernels, in microseconds."""

    step_us: float = 0
    sequence_us: float = 0
    """For each sequence in a step."""
    layer_us: float = 0
    """The small kernels between the timed ones."""
    launch_us: float = 0
    """For each layer of a step outside a CUDA graph. The GPU works meanwhile."""
    request_us: float = 0
    prompt_token_us: float = 0
    """This and `request_us` pass before a request reaches the scheduler."""

    def step_seconds(self, kernels_s: Any, sequences: Any, is_eager: Any, layers: int) -> Any:
        """For numbers and for arrays alike."""
        on_gpu, launches = kernels_s * 1e6 + layers * self.layer_us, is_eager * layers * self.launch_us
        return (np.maximum(on_gpu, launches) + self.step_us + sequences * self.sequence_us) * 1e-6

    def request_seconds(self, prompt_tokens: float) -> float:
        return (self.request_us + prompt_tokens * self.prompt_token_us) * 1e-6


class Precisions(NamedTuple):
    """Names in `PRECISIONS`. The embedding, the head and the KV pool otherwise keep the `plain` one."""

    plain: str
    mixers: str
    mlps: str
    kv: str


class _Batch(NamedTuple):
    contexts: list[int]
    """The context's length, for each chunk of one token."""
    prompts: list[tuple[int, int]]
    """The start and end of each longer chunk."""
    shared_keys: int


class GpuCost:
    def __init__(
        self,
        demand: Demand,
        card: Card,
        options: EngineOptions,
        precisions: Precisions,
        ep: int,
        overheads: Overheads,
    ) -> None:
        self._demand, config = demand, demand.config
        self._config, self._card, self._options, self._precisions = config, card, options, precisions
        self.overheads, self.stand_ins = overheads, dict[str, str]()
        self.ceilings = Ceilings(*card.ceilings("product", precisions.mixers)).times(tp := options.tp)
        self._without_fp4: dict[str, str] = engine_file(options.engine).get("without_fp4", {})
        self._copied_per_s = COPY_SHARE * card.sheet["memory_bytes_per_s"]
        mixers = Counter(mixer.on_one_of(tp) for mixer in config.mixers)
        self._mixing = [(layers, part) for mixer, layers in mixers.items() for part in self._parts(mixer)]
        self._matrices = [
            (shape, count, self._kernel("product", precision), PRECISIONS[precision].bytes)
            for shapes, precision in zip(
                config.matrices(tp), (precisions.mixers, precisions.mlps), strict=True
            )
            for shape, count in shapes.items()
        ]
        self._head = self._kernel("product", precisions.plain)
        experts = "experts" if ep == 1 else "spread_experts"
        self._experts = self._kernel(experts, precisions.mlps) if config.experts else None
        timed_ranks = next((ranks for ranks in (2, 4) if tp <= ranks), 8)
        self._all_reduce = self._kernel("all_reduce", str(timed_ranks)) if tp > 1 else lambda work: 0.0
        self._rows_seconds, self._logits_seconds = cache(self._of_rows), cache(self._of_logits)

    def seconds(self, chunks: Sequence[Chunk]) -> float:
        kernels_s, is_eager = self.kernels_seconds(chunks), self.is_eager(chunks)
        return float(self.overheads.step_seconds(kernels_s, len(chunks), is_eager, self._config.layers))

    def is_eager(self, chunks: Sequence[Chunk]) -> bool:
        return not self._options.cuda_graphs or any(len(chunk.tokens) > 1 for chunk in chunks)

    def kernels_seconds(self, chunks: Sequence[Chunk]) -> float:
        contexts = [chunk.start + 1 for chunk in chunks if len(chunk.tokens) == 1]
        prompts = [(chunk.start, chunk.end) for chunk in chunks if len(chunk.tokens) > 1]
        shared = self._demand.shared_keys(chunks) if self._options.tree_attention else 0
        batch, rows = _Batch(contexts, prompts, shared), len(contexts) + sum(b - a for a, b in prompts)
        read = sum(len(chunk.sampler_inputs) for chunk in chunks)
        mixing = sum(layers * part(batch) for layers, part in self._mixing)
        return mixing + self._rows_seconds(rows) + (self._logits_seconds(read) if read else 0)

    def transfer_seconds(self, tokens: int) -> float:
        """The time to move KV between the pool and the host. Each rank moves its own heads."""
        numbers = sum(one.on_one_of(self._options.tp).cache.numbers_per_token for one in self._config.mixers)
        size = tokens * numbers * PRECISIONS[self._precisions.kv].bytes
        return size / (COPY_SHARE * self._card.sheet["host_bytes_per_s"])

    def _kernel(self, operator: str, variant: str) -> Kernel:
        other = None if "fp4_flops" in self._card.sheet else self._without_fp4.get(variant)
        kernel = self._card.kernel(operator, other or variant)
        if stand_in := kernel.stand_in or (other and f"{operator}.{other}"):
            self.stand_ins[f"{operator}.{variant}"] = stand_in
        return kernel

    def _of_rows(self, rows: int) -> float:
        config, hidden = self._config, self._config.hidden_size
        seconds, moved = 0.0, STREAM_BYTES * hidden * config.layers
        for (outputs, inputs), count, kernel, weight_bytes in self._matrices:
            seconds += count * kernel(operators.product(rows, outputs, inputs, weight_bytes))
            moved += count * outputs * OUTPUT_BYTES
        if self._experts:
            each, per_token = config.expert_parameters / self._options.tp, config.experts_per_token
            weight_bytes = PRECISIONS[self._precisions.mlps].bytes
            work = operators.experts(rows * per_token, config.experts, per_token, hidden, each, weight_bytes)
            seconds += config.expert_layers * self._experts(work)
        sums = sum(bool(mixer.heads) for mixer in config.mixers) + config.layers - config.layers_without_mlp
        seconds += sums * self._all_reduce(operators.all_reduce(2 * rows * hidden))
        return seconds + rows * moved / self._copied_per_s

    def _of_logits(self, rows: int) -> float:
        """Each rank computes a share, and gathering them is half an all-reduce."""
        config, weight_bytes = self._config, PRECISIONS[self._precisions.plain].bytes
        share, logits = config.vocabulary // self._options.tp, rows * config.vocabulary
        product = self._head(operators.product(rows, share, config.hidden_size, weight_bytes))
        return (
            product
            + self._all_reduce(operators.all_reduce(logits))
            + logits * LOGIT_BYTES / self._copied_per_s
        )

    def _parts(self, mixer: Mixer) -> list[Callable[[_Batch], float]]:
        def both(operator: str, variant: str = self._precisions.kv) -> tuple[Kernel, Kernel]:
            return self._kernel(f"decode_{operator}", variant), self._kernel(f"prefill_{operator}", variant)

        number_bytes = PRECISIONS[self._precisions.kv].bytes
        key_bytes = mixer.cache.numbers_per_token * number_bytes
        if isinstance(mixer, Recurrence):
            return [partial(_recur, *both("recurrence", "bfloat16"), mixer)]
        if isinstance(mixer, Attention):
            width = 2 * mixer.heads * mixer.head_size
            return [partial(_attend, *both("attention"), width, width, key_bytes, mixer.cache.reach)]
        if not isinstance(mixer, LatentAttention):
            return []
        absorbed = mixer.heads * (2 * mixer.latent_size + mixer.rotated_size)
        if not mixer.index_keys:
            expanded = mixer.heads * (mixer.head_size + mixer.value_size)
            return [partial(_attend, *both("mla"), absorbed, expanded, key_bytes, UNBOUNDED)]
        scored = mixer.index_heads * mixer.index_size
        return [
            partial(_attend, *both("mla"), absorbed, absorbed, key_bytes, mixer.index_keys),
            partial(_attend, *both("attention", "fp8"), scored, scored, mixer.index_size, UNBOUNDED),
        ]


def _attend(
    decode: Kernel,
    prefill: Kernel,
    width: int,
    prefill_width: int,
    key_bytes: float,
    reach: int,
    batch: _Batch,
) -> float:
    seconds = 0.0
    if seen := batch.contexts if reach == UNBOUNDED else [min(one, reach) for one in batch.contexts]:
        work = operators.decode_attention(
            len(seen), keys := sum(seen), longest := max(seen), width, key_bytes
        )
        seconds += decode(work._replace(bytes=max(keys - batch.shared_keys, longest) * key_bytes))
    if prompts := batch.prompts:
        rows = sum(end - start for start, end in prompts)
        pairs = sum(pairs_within(end, reach) - pairs_within(start, reach) for start, end in prompts)
        keys = rows + sum(min(start, reach) for start, _ in prompts)
        longest = min(max(end for _, end in prompts), reach)
        seconds += prefill(operators.prefill_attention(rows, pairs, keys, longest, prefill_width, key_bytes))
    return seconds


def _recur(decode: Kernel, prefill: Kernel, mixer: Recurrence, batch: _Batch) -> float:
    state = mixer.heads * mixer.head_size * mixer.key_size
    groups = (decode, [1] * len(batch.contexts)), (prefill, [end - start for start, end in batch.prompts])
    return sum(
        kernel(operators.recurrence(len(lengths), sum(lengths), max(lengths), state, mixer.channels))
        for kernel, lengths in groups
        if lengths
    )


class CpuCost:
    """This machine's roofline, at a share of its ceilings."""

    def __init__(self, demand: Demand, dtype: torch.dtype, shares_prefixes: bool) -> None:
        self._demand, self._shares_prefixes = demand, shares_prefixes
        self._shares = CPU_SHARES["bfloat16" if dtype == torch.bfloat16 else "float32"]
        self.ceilings = measure_ceilings(CPU, dtype, default_threads())

    def seconds(self, chunks: Sequence[Chunk]) -> float:
        """Products and attention are kernels of their own, so neither hides the other's wait for memory."""
        (compute, bandwidth), demand = self._shares, self._demand
        works = demand.products(chunks), demand.attention(chunks, shares_prefixes=self._shares_prefixes)
        kernels = (
            self.ceilings.least_seconds(int(work[0] / compute), int(work[1] / bandwidth)) for work in works
        )
        return CPU_STEP_S + CPU_SEQUENCE_S * len(chunks) + sum(kernels)

    def transfer_seconds(self, tokens: int) -> float:
        return 2 * tokens * self._demand.kv_bytes / (self.ceilings.bytes_per_s * self._shares[1])
