"""Loads a model's parts from a table of tensor names. A part's own name says its shapes and its sharding."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from sglang_repro.runtime.kernels.operands import Experts, Norm
from sglang_repro.runtime.models.loader import Loader, Projection

TensorTable = Mapping[str, str | tuple[str, ...]]

_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")


def names_of(table: TensorTable, part: str, layer: int | None = None) -> list[str]:
    """A part's tensor names in this layer, or with None outside the layers. Empty if it has none there."""
    names = [row] if isinstance(row := table[part], str) else row
    return [name.replace("{}", str(layer), 1) for name in names if ("{}" in name) == (layer is not None)]


def load_part(load: Loader, part: str, names: list[str], layout: Collection[str] = ()) -> Any:
    config = load.config
    hidden, inner, size = config.hidden_size, config.mlp_size, config.head_size
    q, kv = config.heads * size, config.kv_heads * size

    def has_bias(name: str) -> bool:
        return f"{name}.bias" in load.weights if config.biased is None else part in config.biased

    def projection(name: str, outputs: int, inputs: int) -> Projection:
        return load.projection(name, outputs, inputs, has_bias(name), transposed="transposed" in layout)

    def norm(name: str, width: int) -> Norm:
        for epsilon in filter(lambda one: one is not None, map(config.setting, _EPSILONS)):
            return load.norm(name, width, epsilon, has_bias(name))
        raise ValueError(f"the model's config.json has none of {', '.join(_EPSILONS)}")

    def mlp(names: Iterable[str], size: int) -> list[Projection]:
        *ups, down = names
        return [*(projection(name, size, hidden) for name in ups), projection(down, hidden, size)]

    def experts(names: list[str], size: int) -> Iterable[list[Projection]]:
        """A checkpoint may hold all of a layer's in two tensors."""
        stem, count = names[0].partition("{}")[0], config.experts
        if f"{stem}gate_up_proj" not in load.weights:
            return (mlp((name.format(number) for name in names), size) for number in range(count))
        gate, up = load.weights.take(f"{stem}gate_up_proj", count, 2 * size, hidden).chunk(2, dim=1)
        each = zip(gate, up, load.weights.take(f"{stem}down_proj", count, hidden, size), strict=True)
        return ([Projection.whole(stem, one) for one in own] for own in each)

    match part, *names:
        case "embedding", name:  # Tied tensors are saved under either name.
            only_head = "lm_head.weight" in load.weights and f"{name}.weight" not in load.weights
            name = "lm_head" if only_head and config.tied_embeddings else name
            return load.embedding(name, config.vocabulary)
        case "position_embedding", name:
            return load.embedding(name, config.context_length)
        case "qkv", _, _, _:
            return load.qkv(*map(projection, names, (q, kv, kv), [hidden] * 3))
        case "qkv", name:
            rows = torch.arange(q + 2 * kv).view(config.kv_heads if "qkv_by_head" in layout else 1, -1)
            shares = rows.split([width // len(rows) for width in (q, kv, kv)], dim=1)
            whole = projection(name, q + 2 * kv, hidden)
            return load.qkv(*(whole.outputs(share.flatten()) for share in shares))
        case "head_norms", _, _:
            return [norm(name, size) for name in names if config.head_norms]
        case "out", name:
            return load.out(projection(name, hidden, q))
        case "mlp", _, _, *_:
            return load.mlp(*mlp(names, inner))
        case "experts", router, _, _, _:
            narrow = replace(load.unadapted, shard=replace(load.shard, mlp=load.shard.expert))
            each = experts(names[1:], config.expert_size or inner)
            gate_up, down = zip(*(narrow.mlp(*own) for own in each), strict=True)
            scores = load.sensitive(projection(router, config.experts, hidden))
            return Experts(scores, list(gate_up), list(down), config.experts_per_token)
        case _, name if part.endswith("norm"):
            return norm(name, hidden)
    raise ValueError(f"a model's tensors cannot have the part {part!r} with {len(names)} names")
