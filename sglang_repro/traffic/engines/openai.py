"""OpenAI's prompt cache. These rules come from its documentation alone, as it stood in December 2026:
https://developers.openai.com/api/docs/guides/prompt-caching, and its API's reference for the settings.
"""

import re
from dataclasses import dataclass

from sglang_repro.traffic.engines.breakpoints import MOST_MARKS, Breakpoints, Plan
from sglang_repro.traffic.engines.rules import Call, LongLife, Rules
from sglang_repro.traffic.layout.vendor_blocks import MESSAGES, SYSTEM, Mark
from sglang_repro.traffic.read.formats.format import value_at

MODELS = re.compile(r"(^|/|ft:)((chat)?gpt-[3-9]|o[1-9](-|$)|codex-)")
MINIMUM, STEP = 1024, 128
IDLE_S = 300  # It says 5 to 10 minutes.
A_DAY = LongLife(24 * 3600, 1, '"prompt_cache_retention": "24h", on a model that has it')


@dataclass(frozen=True)
class Automatic(Rules):
    """Before GPT-5.6."""

    def lives_long(self, call: Call) -> bool:
        return self.all_live_long or call.setting("prompt_cache_retention") == "24h"


@dataclass(frozen=True)
class Marked(Breakpoints):
    """From GPT-5.6 on. Unless a request says otherwise, its last message has a breakpoint."""

    first_marked: int = SYSTEM
    markers: tuple[str, ...] = ('"prompt_cache_breakpoint": {"mode": "explicit"}',)
    plan_needs: tuple[str, ...] = ('the request: "prompt_cache_options": {"mode": "explicit"}',)

    def logged_marks(self, call: Call) -> Plan:
        is_explicit = value_at(call.setting("prompt_cache_options"), "mode") == "explicit"
        return (call.marks if is_explicit else (*call.marks, Mark(MESSAGES, -1)))[-MOST_MARKS:]


def rules(model: str, shows_marks: bool) -> Rules:
    named = re.search(r"gpt-(\d)(?:\.(\d+))?(?!\d)", model)
    version = (int(named[1]), int(named[2] or 0)) if named else (4, 0)
    if version < (5, 6):
        is_long = version == (5, 5)  # It has no other retention.
        return Automatic("openai", STEP, MINIMUM, IDLE_S, 1, A_DAY, is_long, is_vendor=True)
    return (Marked if shows_marks else Rules)("openai", 1, MINIMUM, 1800, 1.25, is_vendor=True)
