"""Runs all of a model's layers as one call of the SIMD extension, where that is the same computation.

The model's own `forward` is run once on symbols, and what it did is compared with the one layer that the
extension knows. A model that does anything else, such as one that was edited, runs operation by operation.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sglang_repro.runtime.kernels.cpu import CpuKernels, Forward, FusedLayer
from sglang_repro.runtime.kernels.operands import Norm, PagedCache, Rope
from sglang_repro.runtime.models.model import Model


class Op:
    """Stands for a tensor, as the operation that made it. Any use of it but these raises."""

    __match_args__ = ("name", "args")

    def __init__(self, name: str, *args: Any) -> None:
        self.name, self.args = name, args

    def __add__(self, other: Any) -> "Op":
        return Op("add", self, other)


class _Tracer:
    """Stands for the kernels."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def record(*args: Any) -> Any:
            op, results = Op(name, *args), {"split_heads": "qkv", "rope": "qk"}.get(name)
            return [Op(result, op) for result in results] if results else op

        return record


def fuse(model: Model) -> Forward | None:
    if isinstance(model.ops, CpuKernels) and model.shard.is_whole:
        with suppress(AttributeError, TypeError, ValueError):  # It used a symbol as a tensor, or differs.
            return model.ops.fuse(*_trace(model))
    return None


def _trace(model: Model) -> tuple[list[FusedLayer], Rope]:
    traced: Any = copy.copy(model)
    traced.ops = _Tracer()
    embedded, pool = Op("embedded"), [Op("pool") for _ in model.layers]
    plan: Any = Op("plan")
    plan.positions = Op("positions")
    x, layers, ropes = traced.forward(embedded, plan, pool), list[FusedLayer](), list[Rope]()
    for own_pool in reversed(pool):
        x, *mlp = _undo_mlp(x)
        x, rope, cache, *attention = _undo_attention(x, model)
        if (cache.pool, cache.plan) != (own_pool, plan):
            raise ValueError("another cache")
        layers.insert(0, FusedLayer._make([*attention, *mlp, cache.window]))
        ropes.append(rope)
    if x is not embedded or any(rope is not ropes[0] for rope in ropes):
        raise ValueError("more than the layers, or more than one RoPE")
    return layers, ropes[0]


def _undo_mlp(result: Op) -> tuple[Any, ...]:
    """result = x + down(silu_and_mul(gate_up(rms_norm(x))))"""
    match result:
        case Op("add", [x, Op("linear", [Op("silu_and_mul", [Op("linear", [normed, gate_up])]), down])]):
            source, norm = _undo_norm(normed)
            if source is x and gate_up.gated:
                return x, norm, gate_up, down
    raise ValueError("another MLP")


def _undo_attention(result: Op, model: Model) -> tuple[Any, ...]:
    """q, k, v = qkv(rms_norm(x)); result = x + out(attention(rope(rms_norm(q), rms_norm(k)), v))"""
    match result:
        case Op(
            "add",
            [
                x,
                Op(
                    "linear",
                    [Op("attention", [Op("q", [roped]), Op("k", [too]), v, PagedCache() as cache]), out],
                ),
            ],
        ):
            match roped, v:
                case (
                    Op("rope", [q, k, rope, positions]),
                    Op("v", [Op("split_heads", [Op("linear", [normed, qkv]), heads]) as split]),
                ):
                    (source, norm), (q, q_norm), (k, k_norm) = map(_undo_norm, (normed, q, k))
                    found = (source, too, positions, heads, q.name, q.args, k.name, k.args)
                    if found == (x, roped, cache.positions, model.heads, "q", (split,), "k", (split,)):
                        return x, rope, cache, norm, qkv, q_norm, k_norm, out
    raise ValueError("another attention")


def _undo_norm(result: Op) -> tuple[Op, Norm | None]:
    """Each of the norms is optional."""
    return (result.args[0], result.args[1]) if result.name == "rms_norm" else (result, None)
