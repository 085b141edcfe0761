"""`python -m sglang_repro.explain TRACE`: the hit rate that a log could reach, and why it misses."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from sglang_repro.analysis.report.traffic_summary import summary_lines
from sglang_repro.command import run_command
from sglang_repro.inputs.checkpoint import Checkpoint
from sglang_repro.protocol import Generation
from sglang_repro.traffic.cache.optimal import uses_of
from sglang_repro.traffic.layout.prompts import Prompt
from sglang_repro.traffic.read.log_files import is_log_name
from sglang_repro.traffic.read.summary import plural
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.traffic.read.values import UNITS
from sglang_repro.traffic.report.explanation import CACHE_TTL_S, PAGE_SIZES, Explanation, Prices
from sglang_repro.traffic.requests import Request

SHRINK_MARGIN = 1.25  # A replay knows no tokenizer, and scales text down from an estimate of its length.
GATE_FAILED, BAD_INPUT = 1, 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sglang-repro explain", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("trace", type=Path, nargs="+", help="a log's files or folders, or a program as for workload=custom")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer; no weights are read")
    add("--json", action="store_true", help="print everything as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with the plots")
    add("--keep-text", action="store_true", help="put the excerpts in that page too")
    add(
        "--field",
        action="append",
        default=[],
        metavar="NAME=PATH",
        help="where a field is, as in prompt=obj.text",
    )
    add("--since", type=float, metavar="SECONDS", help="after the first request")
    add("--until", type=float, metavar="SECONDS")
    add("--sample", type=float, default=1, metavar="SHARE", help="of whole conversations")
    add("--time-unit", choices=UNITS, help="of times that are numbers, where the format does not say")
    add("--block-size", type=int, metavar="TOKENS", help="of hash_ids, where the format does not say")
    add(
        "--cache-ttl",
        type=float,
        default=CACHE_TTL_S,
        metavar="SECONDS",
        help="how long an idle prefix is kept",
    )
    add("--prices", type=float, nargs=2, metavar=("COMPUTED", "CACHED"), help="of a million prompt tokens")
    add("--page-sizes", type=int, nargs="+", default=PAGE_SIZES, metavar="TOKENS")
    add("--min-hit-rate", type=float, metavar="SHARE", help="exit with 1 below this")
    add("--baseline", type=Path, metavar="FILE", help="an earlier --json; exit with 1 below its hit rate")
    add("--tolerance", type=float, default=0.01, metavar="SHARE", help="of --baseline; 0.01 by default")
    options = parser.parse_intermixed_args()
    for name in ("min_hit_rate", "tolerance"):
        if not 0 <= (getattr(options, name) or 0) <= 1:
            parser.error(f"--{name.replace('_', '-')} is a share from 0 to 1")
    if min(options.page_sizes) < 1 or not all("=" in field for field in options.field):
        parser.error("--page-sizes must be at least 1, and --field is NAME=PATH")
    if not options.cache_ttl > 0 or not all(0 <= price < math.inf for price in options.prices or ()):
        parser.error("--cache-ttl must be above 0, and --prices at least 0")
    return options


def program_prompts(path: Path, model: str) -> Iterator[Prompt]:
    """Runs the program on the simulator, whose outputs are made up but keep to any pattern."""
    from sglang_repro.harness.data.sources import DataSource
    from sglang_repro.harness.load.driver import run_repeat
    from sglang_repro.runtime.simulation.engine import SimulatedEngine
    from sglang_repro.workloads.custom import build

    with redirect_stdout(sys.stderr), SimulatedEngine(model) as engine:
        outcomes = run_repeat(build(DataSource(None), str(path), None).tasks, engine, 1, "explain").outcomes
    for number, outcome in enumerate(outcomes, 1):
        if outcome.error:
            raise ValueError(f"the program failed on input {number}: {outcome.error}")
        for call in outcome.calls:
            for use in uses_of(call.reply) or ():
                is_generation = isinstance(call.reply, Generation)
                outputs = max(0, len(use.computed) - use.prompt_tokens) * is_generation
                yield Prompt(Request(number), np.array(use.computed, np.int32), outputs)
    if not any(outcome.calls for outcome in outcomes):
        raise ValueError("the program makes no call")


def least_hit_rate(options: argparse.Namespace) -> float:
    least: float = options.min_hit_rate or 0
    if options.baseline is None:
        return least
    try:
        earlier = float(json.loads(options.baseline.read_bytes())["optimal_hit_rate"])
    except (ValueError, KeyError, TypeError, RecursionError):
        earlier = math.nan
    if not 0 <= earlier <= 1:
        raise ValueError(f"{options.baseline} is not the output of explain --json")
    return max(least, earlier - float(options.tolerance))


def kv_bytes_per_token(config: dict[str, Any]) -> int | None:
    """In 16 bits. Any tokenizer will do for the rest, but only a Llama's KV has a size that is known here."""
    if config.get("model_type") not in ("llama", "mistral", "mixtral", "qwen2", "qwen3"):
        return None
    heads = config.get("num_attention_heads", 32)  # The defaults are Llama 2's, which LLaVA leaves unsaid.
    size = config.get("head_dim") or config.get("hidden_size", 4096) // heads
    return int(4 * config.get("num_hidden_layers", 32) * (config.get("num_key_value_heads") or heads) * size)


def too_long_prompts(lengths: dict[str, Sequence[int]], config: dict[str, Any]) -> tuple[int, list[str]]:
    """How many prompts are too long for the model, and a warning if any is."""
    context = config.get("max_position_embeddings") or config.get("n_positions") or math.inf
    if not (count := sum(length >= context for length in lengths["prompt"])):
        return 0, []
    shrink = math.ceil(SHRINK_MARGIN * (max(lengths["prompt"]) + max(lengths["output"], default=0)) / context)
    return count, [
        f"{plural(count, 'prompt')} too long for the model's context of {context:,} tokens; "
        f"choose another --model, or replay with workload.shrink={shrink}"
    ]


def explained(options: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The result, and the lines that say what was read."""
    trace = None
    if len(options.trace) > 1 or options.trace[0].suffix != ".py":
        fields = dict(field.split("=", 1) for field in options.field)
        window = options.since, options.until, options.sample
        trace = Trace(
            options.trace, fields, *window, time_unit=options.time_unit, block_size=options.block_size
        )
    summary = trace.summary if trace else None  # A wrong file is refused before the tokenizer is loaded.

    from sglang_repro.inputs.tokenizer import Tokenizer  # Slow to import.

    checkpoint = Checkpoint(options.model)
    prices = options.prices and Prices(*options.prices)
    explanation = Explanation(Tokenizer(checkpoint), options.page_sizes, options.cache_ttl, prices)
    if trace:
        explanation.read(trace, summary)
    else:
        for prompt in program_prompts(options.trace[0], options.model):
            explanation.add(prompt)
    found = explanation.result()
    # Seconds are the longest unit, so what does not expire in seconds expires in none.
    if summary and any(finding["kind"] == "expired_cache" for finding in found["findings"]):
        summary.require_unit("whether the cache expires", "time")
    check = explanation.check
    too_long, warnings = too_long_prompts(dict(explanation.lengths), checkpoint.text_config)
    counts = {
        "too_long": too_long,
        "counted_tokens": {"ours": check.ours, "log": check.logged} if check.logged else None,
    }
    result = {
        "model": options.model,
        "kv_bytes_per_token": kv_bytes_per_token(checkpoint.text_config),
        "counted_in": "line" if trace else "input",
        "read": summary and summary.as_json() | counts,
        "warnings": [*(summary.warnings() if summary else ()), *check.warnings(), *warnings],
        **found,
    }
    return result, [*(summary.lines() if summary else ()), *[f"  {check}."] * bool(check.logged)]


def require_place_for_page(path: Path) -> None:
    """In `--html logs/*.jsonl` the shell makes the first log the page's name."""
    from sglang_repro.analysis.report.traffic_page import is_traffic_page

    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--html takes the name of a file in a folder that exists, not {path}")
    if path.is_file() and not is_traffic_page(path) and (path.stat().st_size or is_log_name(path)):
        raise ValueError(f"--html would replace {path}, which is no page of explain's; give the page a name")


def main() -> None:
    options = parse_arguments()
    if options.html:
        require_place_for_page(options.html)
    least = least_hit_rate(options)
    result, read = explained(options)
    for warning in result["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    print(json.dumps(result, indent=2) if options.json else "\n".join([*read, *summary_lines(result)]))
    if options.html:
        from sglang_repro.analysis.report.traffic_page import traffic_page

        options.html.write_text(traffic_page(result, read, keep_text=options.keep_text), encoding="utf-8")
    if (rate := result["optimal_hit_rate"]) is None:
        if options.min_hit_rate is not None or options.baseline:
            raise ValueError("the log has lengths only, so there is no hit rate to hold against a limit")
    elif rate < least:
        print(f"failed: the hit rate of {rate:.1%} is below {least:.1%}", file=sys.stderr)
        raise SystemExit(GATE_FAILED)


if __name__ == "__main__":
    run_command(main, bad_input_status=BAD_INPUT)
