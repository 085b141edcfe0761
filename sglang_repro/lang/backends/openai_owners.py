"""What servers read otherwise, or pass over, without saying so. Each is known by its models' `owned_by`."""

from contextlib import suppress

from sglang_repro.lang.backends.openai_dialect import NEUTRAL, Body
from sglang_repro.lang.backends.streams import parse_reply
from sglang_repro.protocol import BackendError, Unsupported

PRIORITY_SIGNS = {"vllm": -1, "sglang": 1, "sglang-repro": 1}
LACKS = {
    "vllm": ("stop_regex",),
    "sglang": ("stop_regex",),  # It stops, but leaves the match in the text.
    "llamacpp": (
        "repetition_penalty",
        "min_tokens",
        "stop_token_ids",
        "stop_regex",
        "cache_salt",
        "lora_path",
    ),
}
_DOUBTFUL = {"priority"}.union(*LACKS.values())


def model_cards(listing: str) -> list[Body]:
    """From the reply of `/models`. Without adapters, which have a parent."""
    with suppress(BackendError, LookupError, TypeError, AttributeError):
        return [card for card in parse_reply(listing)["data"] if not card.get("parent") and "id" in card]
    return []


def owner_of(cards: list[Body]) -> str:
    """Empty unless all agree, as behind a gateway they may not."""
    owners = {str(card.get("owned_by") or "") for card in cards}
    return owners.pop() if len(owners) == 1 else ""


def doubtful_fields(body: Body) -> list[str]:
    """Those that ask for something that not every server does alike."""
    return [name for name in body if name in _DOUBTFUL and body[name] != NEUTRAL.get(name)]


def for_owner(body: Body, owner: str) -> Body:
    if lacking := [name for name in doubtful_fields(body) if name in LACKS.get(owner, ())]:
        raise Unsupported(f"this server ({owner}) would not honour {', '.join(lacking)}")
    if "priority" not in body:
        return body
    if owner not in PRIORITY_SIGNS:
        raise Unsupported(
            "servers differ on whether a higher priority goes first, and this one's /models does not say "
            f"that it is owned by one of {', '.join(PRIORITY_SIGNS)}"
        )
    return body | {"priority": PRIORITY_SIGNS[owner] * body["priority"]}
