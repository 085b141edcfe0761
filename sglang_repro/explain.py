"""`python -m sglang_repro.explain TRACE`: a log's hit rate and its bill, and why it misses the cache."""

import argparse
import json
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from sglang_repro.analysis.report.traffic_summary import summary_lines
from sglang_repro.command import run_command
from sglang_repro.inputs.checkpoint import DEFAULT_MODEL, Checkpoint, read_json
from sglang_repro.inputs.presets import checkpoint_named
from sglang_repro.protocol import Generation
from sglang_repro.traffic.cache.optimal import uses_of
from sglang_repro.traffic.engines.choice import OWN_SERVERS, VENDORS, EngineChoice
from sglang_repro.traffic.layout.prompts import Prompt
from sglang_repro.traffic.read.arguments import add_log_arguments, trace_of
from sglang_repro.traffic.read.formats.apis import ANTHROPIC
from sglang_repro.traffic.read.log_files import is_log_name
from sglang_repro.traffic.read.summary import plural
from sglang_repro.traffic.report import prices
from sglang_repro.traffic.report.explanation import PAGE_SIZES, Explanation
from sglang_repro.traffic.report.gate import read_baseline, regressions
from sglang_repro.traffic.requests import Request

if TYPE_CHECKING:
    from sglang_repro.inputs.model_config import ModelConfig

SHRINK_MARGIN = 1.25  # A replay knows no tokenizer, and scales text down from an estimate of its length.
GATE_FAILED, BAD_INPUT = 1, 2


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sglang-repro explain", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("trace", type=Path, nargs="+", help="a log's files or folders, or a program as for workload=custom")
    add("--json", action="store_true", help="print everything as JSON")
    add("--html", type=Path, metavar="FILE", help="write a page with the plots")
    add("--keep-text", action="store_true", help="put the excerpts in that page too")
    add("--by", metavar="FIELD", help="split the totals by model, tenant, conversation or a path in a record")
    add_log_arguments(parser)
    add = parser.add_argument_group("whose cache").add_argument
    add("--engine", choices=[*OWN_SERVERS, *VENDORS], help="by default, the one that the log implies")
    add("--model", help="a preset, a Hub name or a folder, for its tokenizer and layers; no weights are read")
    add("--cache-ttl", type=float, metavar="SECONDS", help="how long an idle prefix is kept")
    add("--page-sizes", type=int, nargs="+", default=PAGE_SIZES, metavar="TOKENS", help="one is the engine's")
    add = parser.add_argument_group("prices, of a million tokens").add_argument
    add("--prices", type=float, nargs=2, metavar=("COMPUTED", "CACHED"), help="of prompt tokens")
    add("--output-price", type=float, metavar="PRICE")
    add("--write-price", type=float, metavar="PRICE", help="by default, the vendor's multiple of COMPUTED")
    add("--price-file", type=Path, metavar="FILE", help="each model's own, laid out as LiteLLM's price list")
    add("--currency", default="USD")
    add = parser.add_argument_group("the gate, which exits with 1").add_argument
    add("--min-hit-rate", type=float, metavar="SHARE")
    add("--baseline", type=Path, metavar="FILE", help="an earlier --json; prompts must not cost more")
    add("--tolerance", type=float, default=0.01, metavar="SHARE", help="of the cost with no cache")
    add("--constant", action="append", default=[], metavar="VALUE", help="a timestamp or id that is fixed")
    options = parser.parse_intermixed_args()
    for name in ("min_hit_rate", "tolerance"):
        if not 0 <= (getattr(options, name) or 0) <= 1:
            parser.error(f"--{name.replace('_', '-')} is a share from 0 to 1")
    if min(options.page_sizes) < 1 or not (options.cache_ttl is None or options.cache_ttl > 0):
        parser.error("--page-sizes must be at least 1, and --cache-ttl above 0")
    return options


def prices_of(options: argparse.Namespace) -> prices.Prices | None:
    given = dict(zip((prices.INPUT, prices.READ), options.prices or (), strict=False))
    given |= {prices.OUTPUT: options.output_price, prices.WRITE: options.write_price}
    others = {key: price / 1e6 for key, price in given.items() if price is not None}
    if not all(0 <= price < math.inf for price in others.values()) or (others and not options.prices):
        raise ValueError("prices must be at least 0, and --output-price and --write-price go with --prices")
    listed = read_json(options.price_file) if options.price_file else {}
    return prices.Prices(others, listed, options.currency) if others or options.price_file else None


def program_prompts(path: Path, checkpoint: Checkpoint) -> Iterator[Prompt]:
    """Runs the program on the simulator, whose outputs are made up but keep to any pattern."""
    from sglang_repro.harness.data.sources import DataSource
    from sglang_repro.harness.load.driver import run_repeat
    from sglang_repro.runtime.simulation.engine import SimulatedEngine
    from sglang_repro.workloads.custom import build

    with redirect_stdout(sys.stderr), SimulatedEngine(checkpoint.folder) as engine:
        outcomes = run_repeat(build(DataSource(None), str(path), None).tasks, engine, 1, "explain").outcomes
    for number, outcome in enumerate(outcomes, 1):
        if outcome.error:
            raise ValueError(f"the program failed on input {number}: {outcome.error}")
        for call in outcome.calls:
            for use in uses_of(call.reply) or ():
                is_generation = isinstance(call.reply, Generation)
                outputs = max(0, len(use.computed) - use.prompt_tokens) * is_generation
                request = Request(number, output_tokens=outputs, conversation=str(number))
                yield Prompt(request, np.array(use.computed, np.int32), outputs)
    if not any(outcome.calls for outcome in outcomes):
        raise ValueError("the program makes no call")


def too_long_prompts(lengths: dict[str, Sequence[int]], context: float) -> tuple[int, list[str]]:
    """How many prompts are too long for the model, and a warning if any is."""
    if not (count := sum(length >= context for length in lengths["prompt"])):
        return 0, []
    shrink = math.ceil(SHRINK_MARGIN * (max(lengths["prompt"]) + max(lengths["output"], default=0)) / context)
    return count, [
        f"{plural(count, 'prompt')} too long for the model's context of {context:,} tokens; "
        f"choose another --model, or replay with workload.shrink={shrink}"
    ]


def model_named(name: str | None) -> "tuple[Checkpoint, ModelConfig | None]":
    """The checkpoint whose tokenizer counts, and the model's sizes if a model was named."""
    if name is None:
        return Checkpoint(DEFAULT_MODEL), None
    from sglang_repro.inputs.model_config import ModelConfig  # Slow to import.

    checkpoint = checkpoint_named(name)
    is_own = checkpoint.has_tokenizer and not checkpoint.borrows_tokenizer
    return checkpoint if is_own else Checkpoint(DEFAULT_MODEL), ModelConfig.of(checkpoint)


def explained(options: argparse.Namespace, constants: set[str]) -> tuple[dict[str, Any], list[str]]:
    """The result, and the lines that say what was read."""
    is_program = len(options.trace) == 1 and options.trace[0].suffix == ".py"
    if is_program and (options.by or options.engine in VENDORS):
        raise ValueError("--by and a vendor's --engine need a log, and a program has none")
    own_prices = prices_of(options)
    trace = None if is_program else trace_of(options.trace, options, options.by)
    summary = trace.summary if trace else None  # A wrong file is refused before the tokenizer is loaded.

    from sglang_repro.inputs.tokenizer import Tokenizer  # Slow to import.

    checkpoint, config = model_named(options.model)
    engine = EngineChoice(
        options.engine or ("sglang" if is_program else None),
        "anthropic" if summary and list(summary.formats) == [ANTHROPIC.name] else None,
        config.caches if config else (),
        options.page_sizes[0] if len(options.page_sizes) == 1 else None,
        options.cache_ttl,
    )
    explanation = Explanation(Tokenizer(checkpoint), options.page_sizes, engine, own_prices)
    if trace:
        explanation.read(trace, summary)
    else:
        for prompt in program_prompts(options.trace[0], checkpoint):
            explanation.add(prompt)
    found = explanation.result(constants, is_split=bool(options.by))
    # Seconds are the longest unit, so what does not expire in seconds expires in none.
    if summary and any(finding["kind"] == "expired_cache" for finding in found["findings"]):
        summary.require_unit("whether the cache expires", "time")
    check = explanation.check
    too_long, warnings = too_long_prompts(
        dict(explanation.lengths), config.context_length if config else math.inf
    )
    unpriced = len(explanation.lengths["prompt"]) - len(explanation.lengths["output"])
    if summary and unpriced > 0 and (options.output_price or options.price_file):
        warnings.append(
            f"{plural(unpriced, 'request')} logged no reply's length, so the cost leaves that out"
        )
    counts = {
        "too_long": too_long,
        "counted_tokens": {"ours": check.ours, "log": check.logged} if check.logged else None,
    }
    result = {
        "model": options.model,
        "tokenizer": checkpoint.name,
        "kv_bytes_per_token": config and 2 * sum(cache.numbers_per_token for cache in config.caches),
        "counted_in": "line" if trace else "input",
        "is_engine_implied": engine.name is None,
        "by": options.by,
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
    baseline = read_baseline(options.baseline) if options.baseline else {}
    result, read = explained(options, {*options.constant, *baseline.get("steady_values", ())})
    for warning in result["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    print(json.dumps(result, indent=2) if options.json else "\n".join([*read, *summary_lines(result)]))
    if options.html:
        from sglang_repro.analysis.report.traffic_page import traffic_page

        options.html.write_text(traffic_page(result, read, keep_text=options.keep_text), encoding="utf-8")
    if (rate := result["engine_hit_rate"]) is None and (options.min_hit_rate is not None or baseline):
        raise ValueError("the log has lengths only, so there is no hit rate to hold against a limit")
    failures = list(regressions(result, baseline, options.tolerance)) if baseline else []
    if options.min_hit_rate and rate < options.min_hit_rate:
        failures.append(f"the hit rate of {rate:.1%} is below {options.min_hit_rate:.1%}")
    if failures:
        print("\n".join(f"failed: {failure}" for failure in failures), file=sys.stderr)
        raise SystemExit(GATE_FAILED)


if __name__ == "__main__":
    run_command(main, bad_input_status=BAD_INPUT)
