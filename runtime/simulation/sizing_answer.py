"""Which deployments a search tries, and what it says of them."""

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from sglang_repro.inputs.model_config import ModelConfig
from sglang_repro.runtime.simulation.deployment import deploy
from sglang_repro.runtime.simulation.replica_load import Targets
from sglang_repro.runtime.simulation.sizing import Candidate, Option

_FP8_FLAGS = {"quantization": "--quantization", "kv_dtype": "--kv-cache-dtype"}
_LAUNCH = {
    "vllm": "vllm serve {model} --tensor-parallel-size {tp}",
    "sglang_upstream": "python -m sglang.launch_server --model-path {model} --tp-size {tp}",
    "sglang": "sglang-repro serve model.path={model} device=cuda system.tp={tp}",
}


def candidates(
    config: ModelConfig,
    prices: Mapping[str, float],
    searched: Mapping[str, Sequence[Any]],
    longest: int,
    on_unfit: Callable[[dict[str, Any], str], None],
) -> Iterator[Candidate]:
    """Of each combination of the `searched` settings, if it has room for the `longest` call."""
    for values in product(*map(dict.fromkeys, searched.values())):
        settings = dict(zip(searched, values, strict=True))
        if settings["quantization"] == "fp8" and config.quantization and "auto" in searched["quantization"]:
            continue
        try:
            if settings["engine"] == "sglang" and "fp8" in values:
                raise ValueError("our own engine cannot convert to fp8")
            if (deployment := deploy(config, **settings)).kv_tokens < longest:
                raise ValueError(
                    f"its pool of {deployment.kv_tokens:,} tokens cannot hold a call of {longest:,}"
                )
        except ValueError as error:
            on_unfit(settings, str(error))
        else:
            yield Candidate(deployment, prices.get(settings["hardware"], 1) * settings["tp"], settings)


def described(
    option: Option, model: str, context_length: int, longest: int, is_priced: bool
) -> dict[str, Any]:
    (deployment, _, settings), figures = option.candidate, option.outcome._asdict()
    del figures["is_falling_behind"]
    command = _LAUNCH[settings["engine"]].format(model=shlex.quote(model), tp=settings["tp"])
    command += "".join(f" {flag} fp8" for name, flag in _FP8_FLAGS.items() if settings[name] == "fp8")
    if settings["engine"] == "vllm" and deployment.kv_tokens < context_length:  # It would refuse to start.
        command += f" --max-model-len {max(longest, deployment.kv_tokens * 9 // 10)}"
    return settings | {
        "replicas": option.replicas,
        "gpus": option.replicas * settings["tp"],
        "price_per_hour": option.cost if is_priced else None,
        **figures,
        "kv_tokens": deployment.kv_tokens,
        "command": command,
        "simulation_error": deployment.accuracy and deployment.accuracy._asdict(),
        "notice": deployment.placement.warnings[0],
    }


def what_binds(option: Option, targets: Targets) -> str:
    """For one that fails even where no two conversations meet."""
    outcome, share = option.outcome, f"{targets.share:.0%} of the calls"
    causes = [
        f"--{name} {limit:g} binds: even without load, {share} need up to {seconds:.3g} s"
        for name, limit, seconds in (
            ("ttft", targets.ttft, outcome.ttft_s),
            ("tpot", targets.tpot, outcome.tpot_s),
        )
        if seconds > limit
    ]
    return (
        "; ".join(causes)
        or f"even without load, only {outcome.attainment:.0%} of the calls keep both targets"
    )
