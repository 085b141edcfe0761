"""Anthropic's prompt cache. These rules come from its documentation alone, as it was quoted in December 2026:
https://platform.claude.com/docs/en/build-with-claude/prompt-caching
"""

import re
from functools import partial

from sglang_repro.traffic.engines.breakpoints import Breakpoints
from sglang_repro.traffic.engines.rules import LongLife, Rules

MODELS = re.compile(r"claude")
# The shortest prefix that is cached. The first pattern that a model's name has counts.
MINIMUMS = {
    r"opus-4-[56](?!\d)|haiku-4-5|4-[56]-(opus|haiku)": 4096,
    r"opus-4-7|mythos-preview|3(-5)?-haiku|haiku-3": 2048,
    r"(opus|fable|mythos)-5": 512,
    r"": 1024,
}
AN_HOUR = LongLife(3600, 2, '"ttl": "1h" in each cache_control')
MARKERS = tuple(f'"cache_control": {{"type": "ephemeral", "ttl": "{ttl}"}}' for ttl in ("5m", "1h"))


def rules(model: str, shows_marks: bool) -> Rules:
    """Where a log cannot show the breakpoints, they are taken to be wherever they help."""
    minimum = next(tokens for name, tokens in MINIMUMS.items() if re.search(name, model.replace(".", "-")))
    kind = partial(Breakpoints, lookback=20, markers=MARKERS) if shows_marks else Rules
    return kind("anthropic", minimum=minimum, ttl_s=300, write_price=1.25, long_life=AN_HOUR, is_vendor=True)
