"""What single parts cost, and other output that the manual quotes from a stored benchmark."""

import re

from sglang_repro.results.cells import grouped
from tests.support.figures.benchmarks import COMMANDS, rows_of
from tests.support.figures.wording import code, listed, per_cent, span, table

PLANNING_TARGET_MS = 2


def busy_neighbour(results):
    kept = re.findall(r"(.+): keeps (\d+%)", "\n".join(results.benchmark("busy_neighbour")))
    shares = listed(f"{share} for {name}" for name, share in kept)
    yield f"With one of two cores taken (`benchmarks.busy_neighbour`), the speed that is left is {shares}."


def adapters(results):
    kept = [_share(row["share of its throughput"]) for row in rows_of(results.benchmark("lora"))]
    yield f"""A batch that mixes four adapters of rank 16 keeps {span(kept, per_cent)} of the base model's
        throughput, depending on its shape (`benchmarks.lora`)."""


def planning(results):
    by_context = grouped(rows_of(results.benchmark("planning")), lambda row: int(row["Context"]))
    taken = {context: [float(row["Both, ms"]) for row in rows] for context, rows in by_context.items()}
    spans = listed(f"{span(ms, '{:.1f}'.format)} ms at {context:,}" for context, ms in taken.items())
    verdict = "meets" if max(taken[2000]) < PLANNING_TARGET_MS else "misses"
    yield f"""Planning a step for 256 decoding requests takes {spans} tokens of context, depending on whether
        their prompts are shared (`benchmarks.planning`). So this CPU {verdict}
        [the target](gpu.md#gpu-check) of {PLANNING_TARGET_MS} ms at 2,000 tokens."""


def forced_text(results):
    rows = []
    for layout, ways in grouped(rows_of(results.benchmark("constraints")), lambda row: row["layout"]).items():
        spelled = "{answers unchanged}, in {forward passes} passes".format_map
        rows.append({"Layout": layout} | {code(way["jump_tokens"]): spelled(way) for way in ways})
    yield table(rows)


def overheads(results):
    ours = [cell for cell in results.sweep("peers") if cell.is_own_engine]
    shares = span((cell.metrics["overhead_share"] for cell in ours), "{:.1%}".format)
    cost = re.search(r"[\d.]+ ms", results.benchmark("harness")[0])[0]
    yield f"""On the text workloads above, the scheduler, the tree and the interpreter take {shares} of a run.
        The harness spends {cost} on a streamed call (`python -m sglang_repro.harness.benchmark`)."""


def routing_speed(results):
    found = re.findall(r"(\d+) replicas: ([\d,]+)", "\n".join(results.benchmark("router")))
    rates = listed(f"{round(int(rate.replace(',', '')), -2):,} among {count}" for count, rate in found)
    yield f"""With `prefix`, the calls that one core can place in a second are about {rates} replicas
        (`python -m sglang_repro.runtime.benchmarks.router`)."""


def adaptive_eviction(results):
    yield table(
        [
            {"Pool, in blocks": code(row.pop("Blocks"))}
            | {f"{int(pool):,}": f"{100 * _share(rate):.1f}" for pool, rate in row.items()}
            for row in rows_of(results.benchmark("eviction"))
        ]
    )


def sizing(results):
    command = COMMANDS["size"].replace("sglang_repro", "sglang-repro").replace("DATA", "data")
    yield f"```sh\n{command}\n```"
    first_option = re.match(r"(?s).*?This is simulated", "\n".join(results.benchmark("size")))[0]
    yield f"```text\n{first_option}: ...\n```"


def _share(text):
    return float(text.removesuffix("%")) / 100
