"""Whose rules of scheduling our engine followed in a cell: those of the paper's two engines, or today's."""

from sglang_repro.inputs.engine_rules import ENGINES, engine_rules
from sglang_repro.results.cells import Cell
from sglang_repro.results.record import Settings

PAPERS_RULES, TODAYS_RULES = "the paper's rules", "today's rules"
PAPERS_CONTROL = "vllm_paper"
RULES = {"sglang_paper": PAPERS_RULES, PAPERS_CONTROL: PAPERS_RULES, "sglang": TODAYS_RULES}
# The engine's defaults, which `system=custom` and older results do not spell out.
ALL_ON = {"cache": "radix", "schedule": "lpm", "jump_forward": True, "tree_attention": True}
SCHEDULING = {
    "cache_prompts": "planned",
    "admission": "headroom",
    "prefill_first": False,
    "chunked_prefill": True,
    "decode_steps": 1,
    "refresh_waiting": False,
}
# An ablation or a set-up may change these, and the rules are still that engine's.
ADJUSTABLE = (*ALL_ON, "step_tokens", "max_running")


def engine_of(system: Settings) -> str:
    return str(system.get("engine", "sglang"))


def usual_settings(system: Settings) -> Settings:
    """The settings that `system.engine` implies."""
    return ALL_ON | SCHEDULING | (engine_rules(engine) if (engine := engine_of(system)) in ENGINES else {})


def era_of(cell: Cell) -> str | None:
    """The paper's rules or today's, even if some were overridden. Other systems count as today's."""
    return RULES.get(engine_of(cell.config["system"])) if cell.is_own_engine else TODAYS_RULES


def rules_of(cell: Cell) -> str | None:
    """As `era_of`, but None if a rule was overridden, except in the control, which the paper varied."""
    system = cell.config["system"]
    rules = {name: usual for name, usual in usual_settings(system).items() if name not in ADJUSTABLE}
    is_changed = any(system.get(name, usual) != usual for name, usual in rules.items())
    return None if is_changed and cell.is_own_engine and not is_papers_control(cell) else era_of(cell)


def is_papers_control(cell: Cell) -> bool:
    return cell.is_own_engine and engine_of(cell.config["system"]) == PAPERS_CONTROL
