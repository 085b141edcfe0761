"""Which of the paper's optimisations a cell ran with. Figures and claims go by this, and not by names."""

from sglang_repro.analysis.statistics.engines import ALL_ON, is_papers_control, rules_of
from sglang_repro.results.cells import Cell

CACHE, SCHEDULING, FRONTEND, FSM = "prefix cache", "scheduling", "frontend parallelism", "compressed FSM"
IN_THE_PAPER = (CACHE, SCHEDULING, FRONTEND, FSM)
TREE_ATTENTION = "shared-prefix attention"
# With any other value a cell is an ablation of another kind, or goes beyond the paper.
USUAL = {"cache_depth": None, "eviction": "lru", "fsm_cache": True, "draft": "none", "replicas": 1}


def optimisations_of(cell: Cell) -> frozenset[str] | None:
    """None unless it is our engine, with each optimisation either wholly on or wholly off."""
    system, frontend = ALL_ON | USUAL | cell.config["system"], cell.config["frontend"]
    is_usual = all(system[key] == usual for key, usual in USUAL.items())
    if not (cell.is_own_engine and rules_of(cell) and is_usual):
        return None
    cache, schedule = system["cache"], system["schedule"]
    if is_papers_control(cell) and cache in ("none", "running") and schedule == "fcfs":
        # The paper's scripts did send it some branches together, which shared their prompt.
        return frozenset()
    is_parallel = frontend["parallel"] and not system.get("serial_branches")
    has_hints = frontend["hint"] and cache != "none"
    if cache not in ("radix", "none") or schedule not in ("lpm", "fcfs") or is_parallel != has_hints:
        return None
    switches = {
        CACHE: cache == "radix",
        SCHEDULING: schedule == "lpm",
        FRONTEND: is_parallel,
        FSM: system["jump_forward"],
        TREE_ATTENTION: system["tree_attention"],
    }
    return frozenset(name for name, is_on in switches.items() if is_on)


def is_plain(cell: Cell) -> bool:
    return optimisations_of(cell) == frozenset()


def is_optimised(cell: Cell) -> bool:
    """Whether all of the paper's optimisations are on."""
    return (optimisations_of(cell) or frozenset()) >= set(IN_THE_PAPER)
