"""What real and simulated replicas do alike: get their router and their settings, and mark their replies."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sglang_repro.protocol import Clock
from sglang_repro.runtime.options import EngineOptions
from sglang_repro.runtime.policies.registry import build_policy
from sglang_repro.runtime.policies.routing.router import Router


def make_router(options: EngineOptions, replicas: Iterable[int], kv_tokens: int, clock: Clock) -> Router:
    policy = build_policy("router", options.router, options.router_params, options.seed)
    return Router(policy, replicas, kv_tokens, clock, caches=options.cache != "none")


def describe_replicas(options: EngineOptions) -> dict[str, Any]:
    if not isinstance(name := options.router, str):
        kind = name if isinstance(name, type) else type(name)
        name = f"{kind.__module__}.{kind.__qualname__}"
    return {"replicas": options.replicas, "router": name}


def for_one_replica(options: EngineOptions) -> EngineOptions:
    """Without the router, whose class another machine may not have."""
    alone = replace(options, replicas=1, ray_address=None, prefill_replicas=0, kv_link=None)
    return replace(alone, router="prefix", router_params=None)


def on_replica(reply: Any, number: int) -> Any:
    """The reply, marked with the replica that gave it. A hint's reply is None."""
    if not (reply and reply.service):
        return reply
    return replace(reply, service=replace(reply.service, replica=number))
