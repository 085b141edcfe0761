"""An independent reproduction of the SGLang paper. The public API is what this module exports."""

from typing import TYPE_CHECKING, Any

from sglang_repro.lang.backends.simple import SimpleBackend
from sglang_repro.lang.defaults import flush_cache, get_server_info, global_config, set_default_backend
from sglang_repro.lang.primitives import (
    assistant,
    assistant_begin,
    assistant_end,
    gen,
    gen_int,
    gen_string,
    greedy_token_selection,
    image,
    pause,
    select,
    system,
    system_begin,
    system_end,
    token_length_normalized,
    unconditional_likelihood_normalized,
    user,
    user_begin,
    user_end,
    video,
)
from sglang_repro.lang.program import function
from sglang_repro.lang.reasoning import separate_reasoning
from sglang_repro.protocol import (
    Backend,
    BackendError,
    GenerateRequest,
    Generation,
    OptionScore,
    SamplingParams,
    ScoreRequest,
    Scores,
    TokenLogprob,
    Unsupported,
    Usage,
)

if TYPE_CHECKING:
    from sglang_repro.analysis.figures.selection import plot_results
    from sglang_repro.analysis.statistics.frame import load_calls, load_results
    from sglang_repro.lang.backends.endpoint import RuntimeEndpoint
    from sglang_repro.lang.backends.openai import OpenAI
    from sglang_repro.runtime.constrained.fsm import CompressedFSM
    from sglang_repro.runtime.engine import Engine
    from sglang_repro.runtime.models.llama import Llama
    from sglang_repro.runtime.models.model import Model
    from sglang_repro.runtime.models.registry import register_model
    from sglang_repro.runtime.policies.base import EvictionPolicy, SchedulePolicy
    from sglang_repro.runtime.policies.checkpoints.basic import CheckpointPolicy
    from sglang_repro.runtime.policies.routing.base import RouterPolicy
    from sglang_repro.runtime.serving.runtime import Runtime

__all__ = [
    "Backend",
    "BackendError",
    "CheckpointPolicy",
    "CompressedFSM",
    "Engine",
    "EvictionPolicy",
    "GenerateRequest",
    "Generation",
    "Llama",
    "Model",
    "OpenAI",
    "OptionScore",
    "RouterPolicy",
    "Runtime",
    "RuntimeEndpoint",
    "SamplingParams",
    "SchedulePolicy",
    "ScoreRequest",
    "Scores",
    "SimpleBackend",
    "TokenLogprob",
    "Unsupported",
    "Usage",
    "assistant",
    "assistant_begin",
    "assistant_end",
    "flush_cache",
    "function",
    "gen",
    "gen_int",
    "gen_string",
    "get_server_info",
    "global_config",
    "greedy_token_selection",
    "image",
    "load_calls",
    "load_results",
    "pause",
    "plot_results",
    "register_model",
    "select",
    "separate_reasoning",
    "set_default_backend",
    "system",
    "system_begin",
    "system_end",
    "token_length_normalized",
    "unconditional_likelihood_normalized",
    "user",
    "user_begin",
    "user_end",
    "video",
]

# Imported on first use, so that the language alone loads neither torch nor an HTTP client.
_LAZY = {
    "CheckpointPolicy": "sglang_repro.runtime.policies.checkpoints.basic",
    "CompressedFSM": "sglang_repro.runtime.constrained.fsm",
    "Engine": "sglang_repro.runtime.engine",
    "EvictionPolicy": "sglang_repro.runtime.policies.base",
    "Llama": "sglang_repro.runtime.models.llama",
    "Model": "sglang_repro.runtime.models.model",
    "OpenAI": "sglang_repro.lang.backends.openai",
    "RouterPolicy": "sglang_repro.runtime.policies.routing.base",
    "Runtime": "sglang_repro.runtime.serving.runtime",
    "RuntimeEndpoint": "sglang_repro.lang.backends.endpoint",
    "SchedulePolicy": "sglang_repro.runtime.policies.base",
    "load_calls": "sglang_repro.analysis.statistics.frame",
    "load_results": "sglang_repro.analysis.statistics.frame",
    "plot_results": "sglang_repro.analysis.figures.selection",
    "register_model": "sglang_repro.runtime.models.registry",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
