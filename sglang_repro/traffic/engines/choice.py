"""Whose cache a log's requests met: the engine that the user names, or the one that the log implies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sglang_repro.inputs.layer_cache import LayerCache
from sglang_repro.traffic.engines import anthropic, llama_cpp, openai, sglang, vllm
from sglang_repro.traffic.engines.rules import Rules
from sglang_repro.traffic.requests import Request, blocks_of

OWN_SERVERS = {"sglang": sglang.rules, "vllm": vllm.rules, "llama_cpp": llama_cpp.rules}
VENDORS = {"openai": openai.rules, "anthropic": anthropic.rules}
UNKNOWN_TTL_S = 300


@dataclass(frozen=True)
class EngineChoice:
    name: str | None = None
    of_format: str | None = None
    """The engine that the log's format implies. It counts if the requests imply none."""
    caches: Sequence[LayerCache] = ()
    """What the model's layers cache. A vendor's rules ignore this."""
    page: int | None = None
    ttl_s: float | None = None

    def rules_by_model(self, requests: Iterable[Request]) -> dict[str | None, Rules]:
        signs = defaultdict[str | None, set[str]](set)
        for request in requests:
            signs[request.model] |= _signs(request)
        return {model: self.rules((model or "").lower(), own) for model, own in signs.items()}

    def rules(self, model: str, signs: set[str]) -> Rules:
        implied = _implied(model, signs) or self.of_format
        if (name := self.name or implied) in VENDORS:
            # Hits without any breakpoint mean that whoever wrote the log left the breakpoints out.
            hides_marks = name == implied == "anthropic" and "hits" in signs and "marks" not in signs
            rules = VENDORS[name](model, not hides_marks and "hashes" not in signs)
        else:
            rules = OWN_SERVERS[name or "sglang"](self.caches)
            rules = replace(rules, page=self.page or rules.page)
        return replace(rules, ttl_s=self.ttl_s or (rules.ttl_s if name else UNKNOWN_TTL_S))


def _signs(request: Request) -> set[str]:
    texts = (*request.tools, *(turn["content"] for turn in request.messages))
    found = {
        "marks": any(blocks_of(text)[1] for text in texts),
        "hashes": request.blocks,
        "salt": request.cache_salt,
        "hits": request.cached_tokens,
        "hits of part of a block": (request.cached_tokens or 0) % vllm.BLOCK,
    }
    return {*(sign for sign, is_there in found.items() if is_there), *(request.settings or ())}


def _implied(model: str, signs: set[str]) -> str | None:
    is_open = "/" in model  # A name on the Hub, or a folder.
    evidence = (
        ("llama_cpp", signs & {"cache_prompt", "id_slot"} or model.endswith(".gguf")),
        ("anthropic", anthropic.MODELS.search(model)),
        ("openai", openai.MODELS.search(model) or signs & {"prompt_cache_retention", "prompt_cache_options"}),
        ("vllm", "salt" in signs or (is_open and "hits" in signs and "hits of part of a block" not in signs)),
        ("sglang", is_open),
        ("anthropic", "marks" in signs),
    )
    return next((name for name, holds in evidence if holds), None)
