"""A model on some hardware under some engine: what its steps cost, and the pool that is left beside it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sglang_repro.inputs.devices import CPU, choose_dtype, dtype_name
from sglang_repro.inputs.engine_rules import engine_file
from sglang_repro.inputs.layer_cache import LayerCache, PoolLayout
from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.protocol import require_choice, require_integer
from sglang_repro.runtime.options import STEP_TOKENS, EngineOptions
from sglang_repro.runtime.profiling.roofline import Demand
from sglang_repro.runtime.simulation.accuracy import Kind, accuracy_of
from sglang_repro.runtime.simulation.cards import CARDS, PRECISIONS, Card, load_card
from sglang_repro.runtime.simulation.cost import CpuCost, GpuCost, Overheads, Precisions
from sglang_repro.runtime.worker.capacity import gpu_pool_tokens
from sglang_repro.runtime.worker.placement import Placement, can_free_windows

NOTICE = "This is simulated: the times come from a cost model, and the outputs are made up."
THIS_MACHINE = "this_machine"
QUANTIZATIONS = ("auto", "none", "fp8", "mxfp4", "nvfp4", "int8", "int4")
# As vLLM reports them on an H100: what the driver leaves of a card, and what libraries take outside torch.
USABLE_SHARE, CONTEXT_BYTES, COLLECTIVES_BYTES = 0.9899, 0.25 * 2**30, 1.85 * 2**30


class NoRoom(ValueError):
    """The weights fit, but the engine keeps too much of the rest for itself."""


@dataclass(frozen=True)
class Deployment:
    options: EngineOptions
    """They include the defaults that the engine would choose on that card."""
    placement: Placement
    cost: GpuCost | CpuCost
    demand: Demand
    overheads: Overheads
    pause_s: float = 0
    """Once a request has finished, the engine waits this long for the calls that follow, before it admits."""

    @property
    def kv_tokens(self) -> int:
        return self.placement.kv_tokens


def engine_options(hardware: str, settings: Mapping[str, Any]) -> EngineOptions:
    """What the settings leave open is as the engine would choose it on that card."""
    given = {
        name: value
        for name, value in settings.items()
        if name not in ("quantization", "kv_dtype", "ep", "lockstep")
        and not (value is None and name in ("step_tokens", "max_running"))
    }
    engine = engine_file(EngineOptions.from_dict(given).engine)
    options = EngineOptions.from_dict(engine.get("by_card", {}).get(Path(str(hardware)).stem, {}) | given)
    return replace(options, cuda_graphs=options.cuda_graphs and engine.get("cuda_graphs", True))


def deploy(config: ModelConfig, hardware: str, **settings: Any) -> Deployment:
    """Raises ValueError if it cannot run there."""
    options, ep = engine_options(hardware, settings), settings.get("ep", 1)
    quantization, kv_dtype = settings.get("quantization", "auto"), settings.get("kv_dtype", "auto")
    require_integer("ep", ep, 1)
    if options.draft != "none":
        raise ValueError("the simulator has no real text to draft from")
    if config.unknown_layers:
        raise ValueError(f"the simulator has no costs for layers of the kind {min(config.unknown_layers)!r}")
    precisions = _precisions(config, options, quantization, kv_dtype)
    if hardware == THIS_MACHINE:
        if (quantization, kv_dtype, ep) not in (("auto", "auto", 1), ("none", "auto", 1)):
            raise ValueError("quantization, kv_dtype and ep have costs only on a GPU; set hardware")
        return _on_this_machine(config, options)
    card, engine = load_card(str(hardware)), engine_file(options.engine)
    _require_split(config, options, ep)
    overheads = Overheads(**engine["overheads"])
    dtype = (
        "float16" if precisions.plain == "bfloat16" != dtype_name(config.stored_dtype) else precisions.plain
    )
    bare = Placement(0, dtype, PRECISIONS[precisions.mlps].bytes, None, {})
    demand = Demand(config, bare, PRECISIONS[precisions.kv].bytes)
    cost = GpuCost(demand, card, options, precisions, ep, overheads)
    caches = [mixer.on_one_of(options.tp).cache for mixer in config.mixers]
    layout = _layout(caches, PRECISIONS[precisions.kv].bytes, options)
    options.require_support(layout)
    weights = _weights_bytes(config, options.tp, precisions)
    kv_tokens = _pool_tokens(config, options, card, layout, weights)
    accuracy, sentence = accuracy_of(
        Kind.of(config, options, hardware if hardware in CARDS else f"{card.name} file", precisions.mlps)
    )
    notice = " ".join([NOTICE, sentence, *_borrowing(card, cost.stand_ins)])
    details = {
        **{"device": "cuda", "hardware": card.name, "is_simulated": True, "engine": options.engine},
        **{"quantization": precisions.mlps.replace(precisions.plain, "none"), "kv_dtype": precisions.kv},
        "simulation_error": accuracy and accuracy._asdict(),
    }
    placement = replace(bare, kv_tokens=kv_tokens, details=details, warnings=(notice,), layout=layout)
    return Deployment(options, placement, cost, demand, overheads, engine.get("pause_s", 0))


def _on_this_machine(config: ModelConfig, options: EngineOptions) -> Deployment:
    """Ranks would share its cores, so there is one."""
    dtype = choose_dtype(options.dtype, CPU, config.stored_dtype)
    details = {"device": "cpu", "hardware": THIS_MACHINE, "is_simulated": True, "simulation_error": None}
    notice = f"{NOTICE} This machine's costs were never checked: +experiment=attribution does that."
    placement = Placement(
        options.kv_tokens or config.default_kv_tokens,
        dtype_name(dtype),
        min(config.stored_dtype.itemsize, dtype.itemsize),
        None,
        details,
        (notice,),
        layout=_layout(config.caches, dtype.itemsize, options),
    )
    demand = Demand(config, placement)
    return Deployment(options, placement, CpuCost(demand, dtype, options.tree_attention), demand, Overheads())


def _layout(caches: Sequence[LayerCache], number_bytes: float, options: EngineOptions) -> PoolLayout:
    """Only our own engine needs all layers to be of one shape, to free what lies behind a window."""
    frees = can_free_windows(caches if options.engine == "sglang" else (), options, options.kernels)
    return PoolLayout.of(caches, number_bytes, frees_windows=frees)


def _precisions(config: ModelConfig, options: EngineOptions, quantization: str, kv_dtype: str) -> Precisions:
    for name, value, known in (
        ("quantization", quantization, QUANTIZATIONS),
        ("kv_dtype", kv_dtype, ("auto", "fp8")),
    ):
        require_choice(name, value, known)
    plain = "float32" if options.dtype == "float32" else "bfloat16"
    weights = _stated_quantization(config.quantization) if quantization == "auto" else quantization
    if weights == "fp8" and config.quantization.get("weight_block_size"):
        weights = "fp8_block"
    weights = plain if weights == "none" else weights
    # Checkpoints in these two formats leave attention as it was.
    mixers = plain if weights in ("mxfp4", "nvfp4") else weights
    return Precisions(plain, mixers, weights, "fp8" if kv_dtype == "fp8" else plain)


def _stated_quantization(stated: Mapping[str, Any]) -> str:
    if not stated:
        return "none"
    for name in "mxfp4", "nvfp4", "fp8":
        if name in f"{stated.get('quant_method')} {stated.get('quant_algo')}".lower():
            return name
    groups = list((stated.get("config_groups") or {}).values())
    group = (groups and groups[0].get("weights")) or stated
    kind = group.get("type", "int"), group.get("num_bits") or group.get("bits")
    formats = {("float", 8): "fp8", ("float", 4): "nvfp4", ("int", 8): "int8", ("int", 4): "int4"}
    if kind not in formats:
        raise ValueError(
            f"the simulator has no costs for {stated.get('quant_method')} weights; set quantization"
        )
    return formats[kind]


def _require_split(config: ModelConfig, options: EngineOptions, ep: int) -> None:
    """Our own engine takes uneven shares of the heads."""
    if options.tp > config.heads or (config.heads % options.tp and options.engine != "sglang"):
        raise ValueError(f"tp={options.tp} does not divide the model's {config.heads} heads")
    if options.tp % ep or ep > max(config.experts, 1):
        raise ValueError(f"ep={ep} must divide tp={options.tp}, and the model has {config.experts} experts")


def _weights_bytes(config: ModelConfig, ranks: int, precisions: Precisions) -> float:
    """The bytes of weights that one rank holds."""
    mixers, mlps = (sum(a * b * count for (a, b), count in one.items()) for one in config.matrices(ranks))
    mlps += config.expert_layers * config.experts * config.expert_parameters // ranks
    tables = config.vocabulary * config.hidden_size * (2 - config.tied_embeddings) // ranks
    parts = (mixers, precisions.mixers), (mlps, precisions.mlps), (tables, precisions.plain)
    return sum(count * PRECISIONS[precision].bytes for count, precision in parts)


def _pool_tokens(
    config: ModelConfig, options: EngineOptions, card: Card, layout: PoolLayout, weights: float
) -> int:
    usable = USABLE_SHARE * card.sheet["memory_bytes"]
    free = usable - weights - CONTEXT_BYTES - COLLECTIVES_BYTES * (options.tp > 1)
    if free <= 0:
        raise ValueError(
            f"the weights need {weights / 1e9:.1f} GB on each of tp={options.tp} ranks, and the {card.name} "
            f"has {usable / 1e9:.1f} GB; raise tp, or set quantization"
        )
    memory, rows = engine_file(options.engine).get("memory"), options.step_tokens or STEP_TOKENS["cuda"]
    share = options.mem_fraction_static or (memory or {}).get("share")
    withheld = usable * (1 - (share or 1))
    if not memory:
        return gpu_pool_tokens(config, options, layout.token_bytes, int(free), int(withheld))
    if not share:
        withheld = 1e6 * (memory["spare_mb"] + rows * memory["step_token_mb"])
    if "logit_bytes" in memory:
        logits = memory["logit_bytes"] * (options.max_running or 0) * config.vocabulary
        withheld += max(logits, 6 * rows * config.mlp_size / options.tp) + 2 * rows * config.hidden_size
    room = layout.tokens_in(free - withheld, options.max_running)
    if room < (least := options.kv_tokens or min(config.context_length, 1024)):
        raise NoRoom(
            f"kv_tokens={least} does not fit: {options.engine} has room for {room} beside the weights on the "
            f"{card.name}; raise tp or mem_fraction_static, or set quantization"
        )
    return options.kv_tokens or room


def _borrowing(card: Card, stand_ins: Mapping[str, str]) -> list[str]:
    lent = {lender: [key for key in stand_ins if stand_ins[key] == lender] for lender in stand_ins.values()}
    return [
        f"The {card.name} borrows the constants of {lender} for {', '.join(keys)}."
        for lender, keys in lent.items()
    ]
