"""Qwen3.5, dense or with experts: most layers have a Gated DeltaNet, and the others gated attention."""

from types import SimpleNamespace
from typing import Any, ClassVar

import torch
from torch import Tensor

from sglang_repro.inputs.mixers import Recurrence
from sglang_repro.runtime.kernels.operands import DeltaRule, Norm, PagedCache, RecurrentCache
from sglang_repro.runtime.models.llama import Llama
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.tensor_table import load_part


class Qwen3_5(Llama):
    tensors: ClassVar = {"embedding": "model.embed_tokens", "head": "lm_head"}
    layer_types: ClassVar = ("full_attention", "linear_attention")
    implemented_rope: ClassVar = {}

    def attention(self, x: Tensor, layer: Any, cache: PagedCache | RecurrentCache) -> Tensor:
        ops = self.ops
        x = ops.rms_norm(x, layer.attention_norm)
        qkv, gates = ops.linear(x, layer.qkv), ops.linear(x, layer.gates)
        if isinstance(cache, RecurrentCache):
            qkv = ops.causal_conv(qkv, layer.taps, cache)
            heads = ops.delta_rule(qkv, ops.linear(x, layer.rule_gates), layer.rule, cache)
            return ops.linear(ops.gated(ops.rms_norm(heads, layer.head_norm), gates, "silu"), layer.out)
        q, k, v = ops.split_heads(qkv, self.heads)
        q, k = map(ops.rms_norm, (q, k), layer.head_norms)
        q, k = ops.rope(q, k, self.rope, cache.positions)
        return ops.linear(ops.gated(ops.attention(q, k, v, cache), gates), layer.out)

    def mlp(self, x: Tensor, layer: Any) -> Tensor:
        ops, (gate_up, down) = self.ops, layer.mlp
        x = ops.rms_norm(x, layer.mlp_norm)
        shared = ops.linear(ops.silu_and_mul(ops.linear(x, gate_up)), down)
        if not self.config.experts:
            return shared
        return ops.experts(x, layer.experts) + ops.gated(shared, ops.linear(x, layer.shared_gate))

    def load_layer(self, load: Loader, index: int) -> Any:
        if not load.shard.is_whole:
            raise ValueError("tp above 1 is not implemented for Qwen3.5's recurrent layers")
        at, mixer, hidden = f"model.layers.{index}.", self.config.mixers[index], self.config.hidden_size
        return SimpleNamespace(
            attention_norm=_norm(load, at + "input_layernorm", hidden),
            **_delta_net(load, at + "linear_attn.", mixer)
            if isinstance(mixer, Recurrence)
            else _gated_attention(load, at + "self_attn."),
            mlp_norm=_norm(load, at + "post_attention_layernorm", hidden),
            **_mlps(load, at + "mlp."),
        )

    def load_ends(self, load: Loader) -> None:
        super().load_ends(load)
        self.norm = _norm(load, "model.norm", self.config.hidden_size)


def _norm(load: Loader, name: str, size: int) -> Norm:
    """The checkpoint has each gain less one."""
    norm = load.norm(name, size, load.config.settings.rms_norm_eps)
    return norm._replace(gain=norm.gain + 1)


def _gated_attention(load: Loader, at: str) -> dict[str, Any]:
    config, (heads, kv_heads, size) = load.config, load.shard.heads
    q_and_gates, k, v = (
        load.projection(f"{at}{name}_proj", count * size, config.hidden_size, bool(config.biased))
        for name, count in (("q", 2 * heads), ("k", kv_heads), ("v", kv_heads))
    )
    rows = torch.arange(2 * heads * size).view(heads, 2, size)
    q, gates = (q_and_gates.outputs(own.flatten()) for own in rows.unbind(dim=1))
    return {
        "qkv": load.stacked([q, k, v]),
        "gates": load.stacked([gates]),
        "head_norms": [_norm(load, at + name, size) for name in ("q_norm", "k_norm")],
        "out": load_part(load, "out", [at + "o_proj"]),
    }


def _delta_net(load: Loader, at: str, mixer: Recurrence) -> dict[str, Any]:
    hidden, heads, values = load.config.hidden_size, mixer.heads, mixer.heads * mixer.head_size
    log_rates, biases = (load.floats(at + name, heads) for name in ("A_log", "dt_bias"))
    rule_gates = [load.projection(f"{at}in_proj_{name}", heads, hidden) for name in "ab"]
    return {
        "qkv": load.stacked([load.projection(at + "in_proj_qkv", mixer.channels, hidden)]),
        "gates": load.stacked([load.projection(at + "in_proj_z", values, hidden)]),
        "taps": load.floats(at + "conv1d.weight", mixer.channels, 1, mixer.kernel)[:, 0].T.contiguous(),
        "rule_gates": load.stacked(rule_gates, sensitive=True),
        "rule": DeltaRule(mixer.key_heads, log_rates.exp(), biases),
        "head_norm": load.norm(at + "norm", mixer.head_size, load.config.settings.rms_norm_eps),
        "out": load.stacked([load.projection(at + "out_proj", hidden, values)]),
    }


def _mlps(load: Loader, at: str) -> dict[str, Any]:
    config, names = load.config, ("gate_proj", "up_proj", "down_proj")
    if not config.experts:
        return {"mlp": load_part(load, "mlp", [at + name for name in names])}
    hidden, size = config.hidden_size, config.shared_expert_size
    gate, up, down = (f"{at}shared_expert.{name}" for name in names)
    gate_up = [load.projection(name, size, hidden) for name in (gate, up)]
    return {
        "experts": load_part(load, "experts", [at + "gate", *(at + "experts.{}." + name for name in names)]),
        "mlp": (load.stacked(gate_up, gated=True), load.stacked([load.projection(down, hidden, size)])),
        "shared_gate": load.sensitive(load.projection(at + "shared_expert_gate", 1, hidden)),
    }
