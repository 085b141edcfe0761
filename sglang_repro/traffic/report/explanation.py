"""What a log's prompts get from their cache and cost, what they could, and why not more."""

from array import array
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sglang_repro.traffic.cache.hit_curve import HitCurve
from sglang_repro.traffic.engines.choice import EngineChoice
from sglang_repro.traffic.engines.rules import Call, Rules
from sglang_repro.traffic.layout.prefix_tree import PrefixTree
from sglang_repro.traffic.layout.prompts import Prompt, PromptEncoder
from sglang_repro.traffic.layout.vendor_blocks import Block, marks_in
from sglang_repro.traffic.miss_causes.diagnosis import Diagnosis
from sglang_repro.traffic.miss_causes.history import HistoryEdits
from sglang_repro.traffic.miss_causes.passages import PassageOrder
from sglang_repro.traffic.miss_causes.settings import SettingChanges
from sglang_repro.traffic.miss_causes.steady_values import steady_values
from sglang_repro.traffic.miss_causes.tools import ToolChanges
from sglang_repro.traffic.progress import with_progress
from sglang_repro.traffic.read.summary import ReadSummary, TokenCheck
from sglang_repro.traffic.report.findings import Finding, Findings
from sglang_repro.traffic.report.ledger import Ledger
from sglang_repro.traffic.report.main_branches import MainBranches
from sglang_repro.traffic.report.prices import Prices
from sglang_repro.traffic.requests import Request

if TYPE_CHECKING:
    from sglang_repro.inputs.tokenizer import Tokenizer

PAGE_SIZES = (1, 16, 32)
CURVE_POINTS, SMALLEST_CACHE = 40, 256


class Explanation:
    def __init__(
        self,
        tokenizer: "Tokenizer",
        page_sizes: Sequence[int] = PAGE_SIZES,
        engine: EngineChoice = EngineChoice(),  # noqa: B008
        prices: Prices | None = None,
    ) -> None:
        self._engine, self._prices = engine, prices
        self._rules: dict[str | None, Rules] = engine.rules_by_model([Request(0)])
        self._encoder, self._tree = PromptEncoder(tokenizer, self._in_blocks), PrefixTree()
        self._curves = list(map(HitCurve, page_sizes))
        self._detectors = HistoryEdits(), ToolChanges(), PassageOrder(), SettingChanges()
        self._requests: Iterable[Request] = ()
        self._calls: list[Call] = []
        self._without_prompts: list[Call] = []
        self.check = TokenCheck()
        self.lengths = {"prompt": array("q"), "output": array("q")}

    def read(self, requests: Iterable[Request], summary: ReadSummary | None = None) -> None:
        """`requests` is iterated again for each fix. `summary` counts those that the template refuses."""
        self._requests, self._rules = requests, self._engine.rules_by_model(requests)
        measured = self._measured(with_progress(requests, "Counting", summary.requests if summary else None))
        for prompt in self._encoder.prompts(measured, summary):
            for detector in self._detectors:
                detector.observe(prompt.request)
            self.add(prompt)

    def add(self, prompt: Prompt) -> None:
        (request, tokens, outputs), number = prompt, len(self._tree)
        runs, length = self._tree.add(tokens, outputs, request.cache), len(tokens) - outputs
        for curve in self._curves:
            curve.add(number, len(tokens), length - 1, runs)
        if (blocks := request.blocks) is None and request.input_tokens:
            self.check.add(length, request.input_tokens)
        self.lengths["prompt"].append(length)
        bare = replace(request, prompt="", messages=(), tools=(), blocks=None, reply=())
        unhashed = max(0, length - len(blocks.ids) * blocks.size) if blocks else None
        marks = marks_in(self._in_blocks(request) or ())
        self._calls.append(Call(number, bare, (request.input_tokens or length) / length, marks, unhashed))

    def result(self, constants: Container[str] = (), *, is_split: bool = False) -> dict[str, Any]:
        """`constants` are timestamps and ids that are known not to change."""
        tree, branches = self._tree, MainBranches(self._tree)
        ledger = (findings := self.findings(branches.row_of)).ledger
        texts = (call for call in reversed(self._calls) if call.unhashed is None)
        firsts = {call.request.conversation: call.number for call in texts}
        steady = list(steady_values(findings.setup.tree, sorted(firsts.values()), self._encoder.decode))
        findings.note_steady(steady, constants)
        largest = max([2 * SMALLEST_CACHE, *(curve.pages * curve.page_tokens for curve in self._curves)])
        sizes = (
            np.geomspace(SMALLEST_CACHE, largest, CURVE_POINTS).round().astype(int).tolist() if tree else []
        )
        (whole,) = ledger.totals(findings.served, [""] * len(ledger.calls)).values()
        names = [call.request.group or "(none)" for call in ledger.calls]
        return {
            **whole,
            "currency": self._prices and self._prices.currency,
            "engine": ", ".join(dict.fromkeys(rules.name for rules in ledger.today.rules)) or None,
            "rules": [
                str(rules) + ", by its documentation" * rules.is_vendor for rules in ledger.today.rules
            ],
            "lengths": {name: _spread(lengths) for name, lengths in self.lengths.items() if lengths},
            "findings": list(map(asdict, findings.found)),
            "hit_rate_after_all_fixes": (
                findings.found[-1].hit_rate_if_fixed if findings.found else whole["optimal_hit_rate"]
            ),
            "tokens_by_cause": dict(findings.tokens_by_cause) if tree else {},
            "steady_values": sorted({one.value for one in steady}),
            "groups": ledger.totals(findings.served, names) if is_split else {},
            "cache_tokens": sizes,
            "hit_rate_by_page_size": {
                str(curve.page_tokens): [curve.cached_tokens(size) / tree.prompt_tokens for size in sizes]
                for curve in (self._curves if tree else ())
            },
            "tree": branches.boxes,
        }

    def findings(self, row_of: Callable[[int], float | None] = lambda _: None) -> Findings:
        ledger = Ledger(self._tree, self._calls + self._without_prompts, self._rules, self._prices)
        findings = Findings(ledger, self._encoder.decode, row_of)
        if self._tree:
            is_text = [call.unhashed is None for call in self._calls]
            diagnosis = Diagnosis(self._tree, is_text, self._with_prompts, self._encoder)
            findings.chain(diagnosis.chain([cause for one in self._detectors for cause in one.causes()]))
        return findings

    def _in_blocks(self, request: Request) -> list[Block] | None:
        return self._rules[request.model].blocks(request)

    def _measured(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            if request.output_tokens is not None:
                self.lengths["output"].append(request.output_tokens)
            if not request.has_prompt:
                self.lengths["prompt"].append(request.input_tokens or 0)
                self._without_prompts.append(Call(-1, request, 1))
            else:
                yield request

    def _with_prompts(self) -> Iterator[Request]:
        with_prompts = enumerate(request for request in self._requests if request.has_prompt)
        return (request for number, request in with_prompts if number not in self._encoder.refused)


def causes(requests: Sequence[Request], tokenizer: "Tokenizer") -> list[Finding]:
    """Why these requests, in this order, miss the cache."""
    explanation = Explanation(tokenizer, page_sizes=())
    explanation.read(requests)
    return explanation.findings().found


def _spread(lengths: Sequence[int]) -> dict[str, int]:
    p50, p95, longest = np.percentile(lengths, (50, 95, 100)).astype(int).tolist()
    return {"p50": p50, "p95": p95, "max": longest}
