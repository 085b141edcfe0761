"""What all architectures share: the loop over the layers. A subclass gives the equations inside it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

from torch import Tensor

from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.inputs.model_config import ModelConfig, refuse_settings
from sglang_repro.runtime.kernels.operands import LayerPool, Matrix, Norm, PagedCache, Table, layer_cache
from sglang_repro.runtime.models.loader import Loader
from sglang_repro.runtime.models.rope import load_rope, refuse_rope
from sglang_repro.runtime.models.tensor_table import TensorTable, load_part, names_of


class Model(ABC):
    """A decoder-only transformer, written in the operations of `self.ops` (see kernels/reference.py).

    Activations have a row for each token of the batch, whichever request it belongs to.
    """

    tensors: ClassVar[TensorTable] = {}
    """Where the checkpoint keeps each part. Names with `{}` are a layer's; the others are the model's own."""
    ignored_tensors: ClassVar[tuple[str, ...]] = ()
    """The endings of those that are no weights. Any other that is left over is refused."""
    layout: ClassVar[tuple[str, ...]] = ()
    """`transposed` if matrices are stored inputs first; `qkv_by_head` if a head's q, k and v lie together."""
    implemented: ClassVar[dict[str, Any]] = {}
    """Settings of config.json for which the equations are right at this one value only."""

    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    """The kinds of layer that it has equations for."""
    implementation: ClassVar[str] = "native"
    """Whose code it is, as `model_impl` names it."""

    embedding: Table
    norm: Norm
    head: Matrix

    def __init__(self, load: Loader) -> None:
        self.config, self.ops, self.shard, self.heads = load.config, load.ops, load.shard, load.shard.heads
        if self.tensors and self.config.setting("rope_parameters"):
            self.rope = load_rope(self.config, self.ops.device)
        load.weights.ignore(*self.ignored_tensors)
        self.layers = [self.load_layer(load, index) for index in range(self.config.layers)]
        if self.shard.is_first:
            self.load_ends(load)
            load.weights.refuse_unused()

    @property
    def equations(self) -> object | None:
        """What `forward` runs, if that may be recorded, or captured in CUDA graphs."""
        return self

    @abstractmethod
    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor: ...

    @abstractmethod
    def attention(self, x: Tensor, layer: Any, cache: PagedCache) -> Tensor: ...

    @abstractmethod
    def mlp(self, x: Tensor, layer: Any) -> Tensor: ...

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor: ...

    def decoder_layer(self, x: Tensor, layer: Any, cache: PagedCache) -> Tensor:
        add, summed = self.ops.add_residual, self.shard.sum_over_ranks
        x = add(x, summed(self.attention(x, layer, cache)))
        if (rows := cache.wanted_rows) is None:
            return add(x, summed(self.mlp(x, layer)))
        if len(rows):
            x[rows] += summed(self.mlp(x[rows], layer))
        return x

    def forward(
        self, x: Tensor, plan: Any, pool: Sequence[LayerPool], wanted_rows: Tensor | None = None
    ) -> Tensor:
        """Write the batch's KV into each layer's pool, and return the final states of the wanted rows."""
        x = self.shard.sum_over_ranks(x)
        for number, (layer, kind) in enumerate(zip(self.layers, self.config.caches, strict=True)):
            rows = wanted_rows if number == len(pool) - 1 else None
            x = self.decoder_layer(x, layer, layer_cache(pool[number], plan, kind.reach, rows))
        return x if wanted_rows is None else x[wanted_rows]

    # The rest reads a checkpoint.

    @classmethod
    def configure(cls, checkpoint: Checkpoint) -> ModelConfig:
        """Runs before any weights are fetched. Refuse here whatever the equations would get wrong."""
        settings = checkpoint.text_config
        refuse_settings(settings, is_causal=True, attention_chunk_size=None, per_layer_config={})
        cls.refuse_layers(settings.get("layer_types"))
        if cls.tensors:
            refuse_rope(settings)
        config = ModelConfig.of(checkpoint)
        refuse_settings(vars(config.settings) | settings, **cls.implemented)  # With the family's defaults.
        return replace(config, mlp_matrices=len(cls.tensors["mlp"])) if "mlp" in cls.tensors else config

    @classmethod
    def refuse_layers(cls, kinds: Sequence[str] | None) -> None:
        for kind in kinds or ():
            if kind not in cls.layer_types:
                raise ValueError(f"the model's layer_types value {kind!r} is not implemented")

    def load_layer(self, load: Loader, index: int) -> Any:
        """One layer's weights, which `attention` and `mlp` are given."""
        rows = ((part, names_of(self.tensors, part, index)) for part in self.tensors)
        return SimpleNamespace(**{part: load_part(load, part, at, self.layout) for part, at in rows if at})

    def load_ends(self, load: Loader) -> None:
        """The weights of `embed` and `logits`."""
        for part in sorted(self.tensors):  # The embedding comes before the head that may be tied to it.
            if names := names_of(self.tensors, part):
                own = load.head(self.embedding, *names) if part == "head" else load_part(load, part, names)
                setattr(self, part, own)
