"""Which of the paper's ideas a cell ran with. Figures and claims go by this, and not by any name."""

from sglang_repro.results.cells import Cell

ENGINES = ("sglang", "sglang_plain", "simulated")
CACHE, SCHEDULING, FRONTEND, FSM = "prefix cache", "scheduling", "frontend parallelism", "compressed FSM"
PAPERS_IDEAS = (CACHE, SCHEDULING, FRONTEND, FSM)
OUR_ADDITION = "shared-prefix attention"
# With any other value a cell is an ablation of another kind, or tries an idea that is not the paper's.
USUAL = {"cache_depth": None, "eviction": "lru", "fsm_cache": True, "draft": "none", "replicas": 1}


def ideas_of(cell: Cell) -> frozenset[str] | None:
    """None unless it is our engine, with each idea either wholly on or wholly off."""
    system, frontend = cell.config["system"], cell.config["frontend"]
    if cell.system not in ENGINES or any(system.get(key, usual) != usual for key, usual in USUAL.items()):
        return None
    cache, schedule = system["cache"], system["schedule"]
    is_parallel = frontend["parallel"] and not system.get("serial_branches")
    has_hints = frontend["hint"] and cache != "none"
    if cache not in ("radix", "none") or schedule not in ("lpm", "fcfs") or is_parallel != has_hints:
        return None
    switches = {
        CACHE: cache == "radix",
        SCHEDULING: schedule == "lpm",
        FRONTEND: is_parallel,
        FSM: system["jump_forward"],
        OUR_ADDITION: system["tree_attention"],
    }
    return frozenset(idea for idea, is_on in switches.items() if is_on)


def is_plain(cell: Cell) -> bool:
    return ideas_of(cell) == frozenset()


def has_papers_ideas(cell: Cell) -> bool:
    return (ideas_of(cell) or frozenset()) >= set(PAPERS_IDEAS)
