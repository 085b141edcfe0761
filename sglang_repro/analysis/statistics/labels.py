"""What tables and figures call a cell: its name, and the settings that tell it from those beside it."""

from collections.abc import Callable, Sequence

from sglang_repro.analysis.statistics.engines import engine_of, is_papers_control, usual_settings
from sglang_repro.results.cells import Cell, flattened, precision_of, simulation_error_of
from sglang_repro.results.record import Settings

# So that nobody takes our engine for the authors' own.
OUR_NAMES = {"sglang": "sglang-repro", "sglang_plain": "sglang-repro, plain"}
LABELS = ("_target_", "name", "label", "program_share")
OF_THE_RUN = (
    *("mode", "rate", "burstiness", "scale", "passes", "shuffle", "batches", "concurrency", "seed"),
    *("device", "repeats", "data", "target", "steady", "price_per_hour"),
)


def system_name(cell: Cell, group: list[Cell]) -> str:
    return name_by_settings(cell, group) + _pool(cell, _namesakes(cell, group))


def name_by_settings(cell: Cell, group: list[Cell]) -> str:
    return " ".join([display_name(cell), *differences(cell, _namesakes(cell, group), _system_settings)])


def is_same_system(cell: Cell, other: Cell) -> bool:
    return cell.label == other.label and _system_settings(cell.config) == _system_settings(other.config)


def _namesakes(cell: Cell, cells: list[Cell]) -> list[Cell]:
    return [other for other in cells if other.label == cell.label]


def variant_name(cell: Cell, reference: Cell) -> str:
    if cell.label != reference.label:
        return display_name(cell)
    settings = _differing(cell, [reference], _system_settings)
    if settings == {"dtype": "auto"}:
        return f"{display_name(cell)} in {precision_of(cell.result)}"
    name = " ".join(differences(cell, [reference], _system_settings)) or display_name(cell)
    return name + _pool(cell, [reference])


def _pool(cell: Cell, others: list[Cell]) -> str:
    """A note of the KV pool's size, if another setting has changed that, as ranks or a precision do."""
    sizes = {one.result.get("system", {}).get("kv_tokens") for one in [cell, *others]} - {None}
    own, asked = cell.result.get("system", {}).get("kv_tokens"), cell.config["system"].get("kv_tokens")
    return f" (pool of {own:,} tokens)" if len(sizes) > 1 and own not in (None, asked) else ""


def display_name(cell: Cell) -> str:
    return OUR_NAMES.get(cell.label, cell.label)


def workload_name(cell: Cell, cells: Sequence[Cell]) -> str:
    """How the paper's control was driven makes no other workload of it."""
    others = [one for one in of_workload(cell, cells) if is_papers_control(one) == is_papers_control(cell)]
    return " ".join([cell.workload, *differences(cell, others, run_settings)])


def set_up(cells: Sequence[Cell]) -> str:
    def of(cell: Cell) -> str:
        system, hardware = cell.result["system"], cell.result["environment"]["hardware"]
        model = cell.result["model"]["path"].rstrip("/").rpartition("/")[2]
        machine = system.get("gpu") or f"{hardware['cores']} cores of {hardware['cpu']}"
        if cell.is_simulated:
            several = f"{ranks} x " if (ranks := cell.config["system"].get("tp", 1)) > 1 else ""
            card = str(cell.simulated_hardware).replace("this_machine", machine)
            return f"SIMULATED: {model} on {several}{card}{simulation_error_of(cell.result)}"
        return f"Measured: {model} on {'a server' if cell.system == 'openai' else machine}"

    ours = [cell for cell in cells if cell.is_own_engine]
    return "; ".join(dict.fromkeys(map(of, ours or cells)))


def provenance(cells: Sequence[Cell]) -> str:
    """The note under a table of these cells: their set-up and commit. Gaps add nothing to it."""
    cells = [cell for cell in cells if cell.is_measured]
    return f"{set_up(cells)}. {origin(cells)}" if cells else ""


def commit_of(cell: Cell) -> str:
    return str(cell.result["environment"]["commit"] or "unknown")[:7]


def origin(cells: Sequence[Cell]) -> str:
    """The commit, and a warning of whatever should be the same in all."""
    commits = dict.fromkeys(map(commit_of, cells))
    timed = [cell for cell in cells if cell.simulated_hardware in (None, "this_machine")]
    cpus = dict.fromkeys(str(cell.result["environment"]["hardware"].get("cpu")) for cell in timed)
    return (
        ("The cells DIFFER in their commit: " if len(commits) > 1 else "Commit ")
        + ", ".join(commits)
        + ", with UNCOMMITTED changes" * any(cell.result["environment"].get("dirty") for cell in cells)
        + f". The cells DIFFER in their CPU: {', '.join(cpus)}" * (len(cpus) > 1)
        + "."
    )


def _system_settings(config: Settings) -> Settings:
    return {key: value for key, value in (config["system"] | config["frontend"]).items() if key not in LABELS}


def run_settings(config: Settings) -> Settings:
    own = flattened({key: config.get(key) for key in OF_THE_RUN})
    return {**dict(own), **config["workload"], "model": config["model"]["path"]}


def of_workload(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    return [other for other in cells if other.workload == cell.workload]


def differences(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> list[str]:
    return [
        f"{key}={value:g}" if isinstance(value, float) and value >= 1e6 else f"{key}={value}"
        for key, value in _differing(cell, others, settings).items()
    ]


def _differing(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> Settings:
    own, rest = settings(cell.config), [settings(other.config) for other in others]
    return {key: value for key, value in own.items() if any(_differ(key, own, other) for other in rest)}


def _differ(key: str, own: Settings, other: Settings) -> bool:
    """What follows from another `engine` is not named besides."""
    if engine_of(own) == engine_of(other) or other.get(key) == own[key]:
        return bool(other.get(key) != own[key])
    ruled = [(one, usual[key]) for one in (own, other) if key in (usual := usual_settings(one))]
    return not ruled or any(one.get(key, value) != value for one, value in ruled)
