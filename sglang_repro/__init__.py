"""An independent reproduction of the SGLang paper. The public API is what this module exports."""

from typing import TYPE_CHECKING, Any

from sglang_repro.lang.primitives import gen, select
from sglang_repro.lang.program import function, set_default_backend

if TYPE_CHECKING:
    from sglang_repro.runtime.cache.eviction import EvictionPolicy
    from sglang_repro.runtime.engine import Engine
    from sglang_repro.runtime.scheduling.policies import SchedulePolicy

__all__ = ["Engine", "EvictionPolicy", "SchedulePolicy", "function", "gen", "select", "set_default_backend"]

# Imported on first use, so that the language alone does not load torch.
_LAZY = {
    "Engine": "sglang_repro.runtime.engine",
    "EvictionPolicy": "sglang_repro.runtime.cache.eviction",
    "SchedulePolicy": "sglang_repro.runtime.scheduling.policies",
}


def __getattr__(name: str) -> Any:
    from importlib import import_module

    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
