"""What tables and figures call a cell: its name, and the settings that tell it from those beside it."""

from collections.abc import Callable, Sequence

from sglang_repro.results.cells import Cell, precision_of, simulation_error_of
from sglang_repro.results.record import Settings

# So that nobody takes our engine for the authors' own.
OUR_NAMES = {"sglang": "sglang-repro", "sglang_plain": "sglang-repro, plain"}
LABELS = ("_target_", "name", "label", "program_share")


def system_name(cell: Cell, group: list[Cell]) -> str:
    namesakes = [other for other in group if other.label == cell.label]
    return " ".join([display_name(cell), *differences(cell, namesakes, _system_settings)]) + _pool(
        cell, namesakes
    )


def variant_name(cell: Cell, reference: Cell) -> str:
    if cell.label != reference.label:
        return display_name(cell)
    settings = _differing(cell, [reference], _system_settings)
    if settings == {"dtype": "auto"}:
        return f"{display_name(cell)} in {precision_of(cell.result)}"
    name = " ".join(differences(cell, [reference], _system_settings)) or display_name(cell)
    return name + _pool(cell, [reference])


def _pool(cell: Cell, others: list[Cell]) -> str:
    """Its size, if another setting has changed that, as ranks or a precision do."""
    sizes = {one.result.get("system", {}).get("kv_tokens") for one in [cell, *others]} - {None}
    own, asked = cell.result.get("system", {}).get("kv_tokens"), cell.config["system"].get("kv_tokens")
    return f" (pool of {own:,} tokens)" if len(sizes) > 1 and own not in (None, asked) else ""


def display_name(cell: Cell) -> str:
    return OUR_NAMES.get(cell.label, cell.label)


def workload_name(cell: Cell, cells: Sequence[Cell]) -> str:
    return " ".join([cell.workload, *differences(cell, of_workload(cell, cells), _run_settings)])


def set_up(cells: Sequence[Cell]) -> str:
    def of(cell: Cell) -> str:
        system, hardware = cell.result["system"], cell.result["environment"]["hardware"]
        model = cell.result["model"]["path"].rstrip("/").rpartition("/")[2]
        if cell.is_simulated:
            several = f"{ranks} x " if (ranks := cell.config["system"].get("tp", 1)) > 1 else ""
            return (
                f"SIMULATED: {model} on {several}{cell.simulated_hardware}{simulation_error_of(cell.result)}"
            )
        machine = system.get("gpu") or f"{hardware['cores']} cores of {hardware['cpu']}"
        return f"Measured: {model} on {'a server' if cell.system == 'openai' else machine}"

    ours = [cell for cell in cells if cell.is_own_engine]
    return "; ".join(dict.fromkeys(map(of, ours or cells)))


def _system_settings(config: Settings) -> Settings:
    return {key: value for key, value in (config["system"] | config["frontend"]).items() if key not in LABELS}


def _run_settings(config: Settings) -> Settings:
    keys = (
        "mode",
        "rate",
        "burstiness",
        "scale",
        "passes",
        "shuffle",
        "concurrency",
        "seed",
        "device",
        "repeats",
    )
    return {**{key: config.get(key) for key in keys}, **config["workload"], "model": config["model"]["path"]}


def of_workload(cell: Cell, cells: Sequence[Cell]) -> list[Cell]:
    return [other for other in cells if other.workload == cell.workload]


def differences(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> list[str]:
    return [
        f"{key}={value:g}" if isinstance(value, float) and value >= 1e6 else f"{key}={value}"
        for key, value in _differing(cell, others, settings).items()
    ]


def _differing(cell: Cell, others: list[Cell], settings: Callable[[Settings], Settings]) -> Settings:
    own, rest = settings(cell.config), [settings(other.config) for other in others]
    return {key: value for key, value in own.items() if any(other.get(key) != value for other in rest)}
