"""`python -m sglang_repro.size LOG`: the cheapest deployments that would serve a log's traffic in time."""

import argparse
import gc
import json
import math
import sys
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sglang_repro.analysis.markup.terminal import print_table
from sglang_repro.command import run_command
from sglang_repro.inputs.presets import checkpoint_named
from sglang_repro.progress import program_progress
from sglang_repro.runtime.simulation.cards import CARDS, load_card
from sglang_repro.runtime.simulation.offered_traffic import Call, Conversation, Traffic
from sglang_repro.traffic.layout.prompts import PromptEncoder
from sglang_repro.traffic.layout.synthetic_prompts import token_ids
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.read.arguments import add_log_arguments, trace_of
from sglang_repro.traffic.read.conversations import guess_by_blocks
from sglang_repro.traffic.read.trace import Trace
from sglang_repro.workloads.replay import SyntheticPrompt, Turn
from sglang_repro.workloads.trace import Planner, conversations_in

if TYPE_CHECKING:
    from sglang_repro.inputs.tokenizer import Tokenizer

# So many that two made-up prompts never agree by chance.
VOCABULARY = 2**31
NO_PROMPTS = "Requests that were logged without a prompt are taken to share nothing."


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
    return float(text)


def priced(text: str) -> tuple[str, float]:
    card, _, price = text.rpartition("=")
    if not card:
        raise argparse.ArgumentTypeError(f"must be CARD=PRICE, not {text}")
    return card, positive(price)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="sglang-repro size", description=__doc__.partition(": ")[2])
    add = parser.add_argument
    add("log", type=Path, nargs="+", help="its files or folders")
    add("--model", required=True, help="a preset, a Hub name, or a folder with a config.json")
    add("--ttft", type=positive, required=True, metavar="SECONDS", help="to a call's first token")
    add("--tpot", type=positive, required=True, metavar="SECONDS", help="for each later token")
    add("--share", type=positive, default=0.9, help="of the calls, which must keep both; 0.9")
    add("--rate", type=positive, help="conversations a second; by default the log's own")
    add("--output-tokens", type=int, default=64, metavar="TOKENS", help="where the log has no length; 64")
    add("--json", action="store_true", help="print everything as JSON")
    add = parser.add_argument_group("what to search").add_argument
    add("--price", type=priced, nargs="+", action="extend", metavar="CARD=PRICE", help="a card, for an hour")
    add("--hardware", nargs="+", metavar="CARD", help=f"{', '.join(CARDS)}, or a file")
    add("--engine", choices=("vllm", "sglang_upstream", "sglang"), default="vllm")
    add("--tp", type=int, nargs="+", default=(1, 2, 4, 8), metavar="RANKS")
    add("--quantization", nargs="+", choices=("auto", "fp8"), default=("auto", "fp8"))
    add("--kv-dtype", nargs="+", choices=("auto", "fp8"), default=("auto",))
    add("--top", type=int, default=3, metavar="COUNT", help="how many options to find; 3")
    add_log_arguments(parser)
    options = parser.parse_intermixed_args()
    if options.share > 1 or min(options.top, options.output_tokens, *options.tp) < 1:
        parser.error("--share is at most 1, and --top, --tp and --output-tokens are at least 1")
    options.price = dict(options.price or ())
    options.hardware = options.hardware or list(options.price or CARDS)
    if options.price and (unpriced := set(options.hardware) - options.price.keys()):
        parser.error(f"--price has none for {min(unpriced)}")
    return options


def traffic_of(
    trace: Trace, tokenizer: Callable[[], "Tokenizer"], rate: float, output_tokens: int
) -> Traffic:
    """The calls that `workload=trace` would make, with the log's pauses."""
    summary = trace.summary
    planner = Planner(output_tokens, think=not summary.unitless, is_salted=summary.has_several_caches)
    logged = [requests for _, requests in sorted(conversations_in(trace, None), key=lambda one: one[0])]
    texts = [one for requests in logged for one in requests if one.prompt or one.messages]
    encoded, refused = deque[Any](), set[int]()
    if texts:
        prompts = (encoder := PromptEncoder(tokenizer())).prompts(texts, summary)
        encoded += (one.tokens for one in with_progress(prompts, "Tokenising", len(texts)))
        refused = {id(texts[number]) for number in encoder.refused}
    calls: list[Call] = []

    def call_of(turn: Turn) -> Call:
        if isinstance(turn.prompt, SyntheticPrompt):
            prompt, length = partial(_made_up, turn.prompt), turn.prompt.blocks.tokens
        else:
            prompt, length = partial(_salted, encoded[0], turn.cache_salt), len(encoded.popleft())
        return Call(prompt, length, turn.output_tokens, turn.think_s)

    def chain(turns: Sequence[Turn]) -> list[Call]:
        own = list(map(call_of, turns))
        for (call, turn), (follower, later) in pairwise(zip(own, turns, strict=True)):
            follower.gap_s = later.due_s - turn.due_s
            call.followers.append(follower)
        calls.extend(own)
        return own

    conversations, blocks, origin_s = [], [], logged[0][0].time or 0
    for number, requests in enumerate(logged):
        if not (requests := [one for one in requests if id(one) not in refused]):
            continue
        arguments = planner.task(requests).arguments
        own = chain(arguments["turns"])
        for agent in arguments.get("sub_agents", ()):
            own[max(agent.after - 1, 0)].followers.append(chain(agent.turns)[0])
        conversations.append(Conversation((requests[0].time or origin_s) - origin_s, own[0], number))
        blocks += [one.blocks for one in requests if one.blocks]
    if len(blocks) == len(calls) == len(conversations):
        guessed = zip(conversations, guess_by_blocks(blocks), strict=True)
        conversations = [one._replace(group=first) for one, first in guessed]
    # Recordings that all start at 0 say nothing of when conversations arrive.
    is_spread = len({one.start_s for one in conversations}) > 1
    return Traffic(conversations, calls, summary.span_s if is_spread else None, rate)


def _made_up(prompt: SyntheticPrompt) -> list[int]:
    return list(token_ids(*prompt, VOCABULARY))


def _salted(tokens: Any, salt: str | None) -> list[int]:
    ids: list[int] = tokens.tolist()
    ids[0] += zlib.crc32((salt or "").encode())
    return ids


def sized(options: argparse.Namespace) -> dict[str, Any]:
    for card in options.hardware:
        load_card(card)
    summary = (trace := trace_of(options.log, options)).summary
    print(*(shown := list(summary.lines())), sep="\n", file=sys.stderr)
    own_rate = summary.span_s and summary.conversations / options.sample / summary.span_s
    if not (rate := options.rate or own_rate):
        summary.require_unit("the log's own rate", "time")
        raise ValueError("the log has no times, so give --rate, in conversations a second")

    # Slow to import.
    from sglang_repro.inputs.model_config import ModelConfig
    from sglang_repro.runtime.models.registry import native_class
    from sglang_repro.runtime.simulation.model import BORROWED, SimulatedModel
    from sglang_repro.runtime.simulation.replica_load import Targets
    from sglang_repro.runtime.simulation.sizing import cheapest
    from sglang_repro.runtime.simulation.sizing_answer import candidates, described, what_binds

    config = ModelConfig.of(checkpoint := checkpoint_named(options.model))
    # It widens quantised weights, and on Transformers' classes has neither these costs nor this pool.
    if options.engine == "sglang" and (config.quantization or not native_class(checkpoint)):
        raise ValueError("--engine sglang needs a checkpoint that is not quantised, and that runs natively")
    warnings = [NO_PROMPTS] * bool(summary.without_prompt)

    def tokenizer() -> "Tokenizer":
        lender = SimulatedModel(str(checkpoint.folder))
        if checkpoint.borrows_tokenizer or not lender.has_tokenizer:
            warnings.append(BORROWED)
        return lender.tokenizer

    traffic = traffic_of(trace, tokenizer, rate, options.output_tokens)
    sys.stderr.writelines(f"{line}\n" for line in summary.lines() if line not in shown)
    longest = max(one.prompt_tokens + one.output_tokens for one in traffic.calls)
    if longest > (context := config.context_length):
        raise ValueError(f"the longest call has {longest:,} tokens, and the model's context is {context:,}")

    targets = Targets(options.ttft, options.tpot, options.share)
    searched = {name: getattr(options, name) for name in ("hardware", "tp", "quantization", "kv_dtype")}
    searched["engine"] = [options.engine]
    if config.quantization:  # No engine converts it again.
        searched["quantization"] = ["auto"]
    fitting, binds = candidates(config, options.price, searched, longest)
    gc.freeze()  # Else much of the time goes to looking through all that was imported.
    with program_progress("Deployments", len(fitting)) as advance:
        best, failed = cheapest(fitting, traffic, targets, options.top, advance)
    binds += [what_binds(one, targets) for one in failed]
    return {
        "model": checkpoint.name,
        "rate": rate,
        "calls_per_s": rate * len(traffic.calls) / len(traffic.conversations),
        "targets": targets._asdict(),
        "options": [described(one, checkpoint.name, context, longest, bool(options.price)) for one in best],
        "binds": [] if best else sorted(binds, key=_name),
        "warnings": [*summary.warnings(), *warnings],
    }


def _name(option: dict[str, Any]) -> str:
    precisions = (f", {name}=fp8" for name in ("quantization", "kv_dtype") if option[name] == "fp8")
    return f"{option['hardware']}, tp={option['tp']}{''.join(precisions)}"


def show(result: dict[str, Any]) -> None:
    options, (ttft, tpot, share) = result["options"], result["targets"].values()
    print("{model}, {rate:.3g} conversations ({calls_per_s:.3g} calls) a second".format(**result))
    print(f"{share:.0%} of the calls get {ttft:g} s for the first token, and {tpot:g} s for each later one")
    if not options:
        print("Nothing fits.", *(f"  {_name(one)}: {one['cause']}" for one in result["binds"]), sep="\n")
        return
    rows = [
        {
            "Deployment": _name(one),
            "Replicas": str(one["replicas"]),
            "GPUs": str(one["gpus"]),
            **({"Price an hour": f"{one['price_per_hour']:,.2f}"} if one["price_per_hour"] else {}),
            "TTFT": f"{one['ttft_s']:.2f} s",
            "TPOT": f"{one['tpot_s'] * 1000:.0f} ms",
            "Margin": f"{one['margin']:.0%}",
            "Hit rate": f"{one['hit_rate']:.1%}",
        }
        for one in options
    ]
    print_table(rows)
    if not options[0]["price_per_hour"]:
        print("These need the fewest GPUs. For the cheapest, give --price.")
    if any(one["replicas"] > 1 for one in options):
        print("Replicas need a router that keeps each conversation on one of them.")
    for one in options:
        late = ", which misses the target" * (one["cold_ttft_s"] > ttft)
        print(f"\n{_name(one)}\n  {one['command']}")
        print(f"  Cold first turns take {one['cold_ttft_s']:.2f} s to their first token{late}.")
        print(f"  {one['notice']}")


def main() -> None:
    result = sized(options := parse_arguments())
    for warning in result["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if options.json:
        print(json.dumps(result, indent=2))
    else:
        show(result)


if __name__ == "__main__":
    run_command(main)
