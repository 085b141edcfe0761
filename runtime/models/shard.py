"""The part of each layer that one rank of tensor parallelism holds. A lone engine holds all of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor

from sglang_repro.inputs.layer_cache import FullCache, LayerCache
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.kernels.operands import Heads


@dataclass(frozen=True)
class Shard:
    is_whole: bool
    is_first: bool
    """The first rank also holds the embedding, the output head, and the biases that are added to a sum."""
    query_heads: range
    kv_heads: range
    mlp: slice
    expert: slice
    head_size: int
    sum_over_ranks: Callable[[Tensor], Tensor]

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        rank: int = 0,
        ranks: int = 1,
        sum_over_ranks: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> "Shard":
        """Ranks take whole KV heads. With more ranks than those, several hold one, and split its queries."""
        if ranks > config.heads:
            raise ValueError(f"tp={ranks} is more than the model's {config.heads} attention heads")
        group = config.heads // config.kv_heads
        if ranks <= config.kv_heads:
            kv = _share(range(config.kv_heads), rank, ranks)
            query = range(kv.start * group, kv.stop * group)
        else:
            teams = [_share(range(ranks), head, config.kv_heads) for head in range(config.kv_heads)]
            head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
            kv = range(head, head + 1)
            query = _share(range(head * group, (head + 1) * group), team.index(rank), len(team))
        mlp, expert = (
            slice(size * rank // ranks, size * (rank + 1) // ranks)
            for size in (config.mlp_size, config.expert_size or config.mlp_size)
        )
        return cls(ranks == 1, rank == 0, query, kv, mlp, expert, config.head_size, sum_over_ranks)

    @property
    def heads(self) -> Heads:
        return Heads(len(self.query_heads), len(self.kv_heads), self.head_size)

    def caches(self, config: ModelConfig) -> list[LayerCache]:
        return [
            replace(one, kv_heads=len(self.kv_heads))
            if isinstance(one, FullCache) and not self.is_whole
            else one
            for one in config.caches
        ]

    def columns(self, heads: range) -> slice:
        return slice(heads.start * self.head_size, heads.stop * self.head_size)


def _share(whole: range, number: int, shares: int) -> range:
    return whole[len(whole) * number // shares : len(whole) * (number + 1) // shares]
