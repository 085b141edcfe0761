"""Which deployments a search tries, and what it says of them."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.simulation.deployment import Deployment, deploy
from sglang_repro.runtime.simulation.replica_load import Targets
from sglang_repro.runtime.simulation.sizing import Candidate, Option

_FP8_FLAGS = {"quantization": "--quantization fp8", "kv_dtype": "--kv-cache-dtype fp8_e4m3"}
_LAUNCH = {
    # Some of its versions cache no prefix of a hybrid model unless they are told to.
    "vllm": "vllm serve {model} --enable-prefix-caching --tensor-parallel-size {tp}",
    "sglang_upstream": "python -m sglang.launch_server --model-path {model} --tp-size {tp}",
    "sglang": "sglang-repro serve model.path={model} device=cuda system.tp={tp}",
}


def candidates(
    config: ModelConfig, prices: Mapping[str, float], searched: Mapping[str, Sequence[Any]], longest: int
) -> tuple[list[Candidate], list[dict[str, Any]]]:
    """The combinations of the `searched` settings that can serve the `longest` call, and the others."""
    fitting, unfit = [], []
    for values in product(*map(dict.fromkeys, searched.values())):
        settings = dict(zip(searched, values, strict=True))
        try:
            _require_fit(deployment := deploy(config, **settings), settings, longest)
        except ValueError as error:
            unfit.append(settings | {"cause": str(error)})
        else:
            price = prices.get(settings["hardware"], 1) * settings["tp"]
            fitting.append(Candidate(deployment, price, settings))
    return fitting, unfit


def _require_fit(deployment: Deployment, settings: Mapping[str, Any], longest: int) -> None:
    if settings["engine"] == "sglang" and "fp8" in settings.values():
        raise ValueError("our own engine cannot convert to fp8")
    if settings["engine"] == "sglang" and settings["tp"] > 1 and deployment.placement.layout.state_bytes:
        raise ValueError("our own engine runs recurrent layers on one rank only")
    if deployment.kv_tokens < longest:
        raise ValueError(f"its pool of {deployment.kv_tokens:,} tokens cannot hold a call of {longest:,}")


def described(
    option: Option, model: str, context_length: int, longest: int, is_priced: bool
) -> dict[str, Any]:
    (deployment, _, settings), figures = option.candidate, option.outcome._asdict()
    del figures["is_falling_behind"]
    command = _LAUNCH[settings["engine"]].format(model=shlex.quote(model), tp=settings["tp"])
    command += "".join(f" {flag}" for name, flag in _FP8_FLAGS.items() if settings[name] == "fp8")
    # vLLM refuses to start with less room than one context, and its pool may be a little under ours.
    if settings["engine"] == "vllm" and (room := deployment.kv_tokens * 9 // 10) < context_length:
        command += f" --max-model-len {max(longest, room)}"
    return settings | {
        "replicas": option.replicas,
        "gpus": option.replicas * settings["tp"],
        "price_per_hour": option.cost if is_priced else None,
        **figures,
        "kv_tokens": deployment.kv_tokens,
        "command": command,
        "simulation_error": deployment.placement.details["simulation_error"],
        "notice": deployment.placement.warnings[0],
    }


def what_binds(option: Option, targets: Targets) -> dict[str, Any]:
    """Says which target a deployment misses even without load."""
    outcome, share = option.outcome, f"{targets.share:.0%} of the calls"
    causes = [
        f"--{name} {limit:g} binds: even without load, {share} need up to {seconds:.3g} s"
        for name, limit, seconds in (
            ("ttft", targets.ttft, outcome.ttft_s),
            ("tpot", targets.tpot, outcome.tpot_s),
        )
        if seconds > limit
    ]
    both = f"even without load, only {outcome.attainment:.0%} of the calls keep both targets"
    return option.candidate.settings | {"cause": "; ".join(causes) or both}
