"""Our speed and quality beside today's engines: performance.md, and the README's summary of it."""

from decimal import Decimal
from statistics import geometric_mean

from sglang_repro.analysis.paper.evidence import Gain
from sglang_repro.analysis.statistics.comparison import least_limit
from sglang_repro.analysis.statistics.pairing import bits_of, speed_ups, unequal_work
from sglang_repro.results.cells import grouped
from tests.support.figures.published import Missing, having, the
from tests.support.figures.wording import bold, code, listed, number, span, table, times

PEERS = {"vllm": "vLLM", "openvino": "OpenVINO", "llama_cpp": "llama.cpp"}
SHAPES = {(600, 80, 1): "A", (600, 40, 64): "B", (0, 32, 64): "one stream"}


def against_today(results):
    yield from _compared(_contests(results.sweep("peers")))


def at_8_bits(results):
    yield from _compared(_contests(results.sweep("int8")))


def on_images(results):
    yield from _compared(_contests(results.sweep("avx2_images")))


def plain_shapes(results):
    contests = _contests(results.sweep("shapes*"))
    bits = bits_of(contests[0][0].ours)
    ours = [contest[0].ours for contest in contests if bits_of(contest[0].ours) == bits]
    operations, read = (
        max(rate for cell in ours for rate in cell.by_round(f"roofline.{name}_per_s").values()) / 1e9
        for name in ("operations", "bytes")
    )
    yield f"At {bits} bits the machine could do {operations:,.0f} GFLOP/s, and read {read:.0f} GB/s."
    yield from _compared(contests, "Shape")


def larger_model(results):
    yield from _by_shape(results.sweep("larger*"))


def on_avx2(results):
    contests = _contests(results.sweep("avx2_peers"))
    yield from _compared(contests)
    most = geometric_mean(contest[0].estimate.value / _share(contest[0].ours) for contest in contests)
    yield f"If we ran at the limit, the mean would be {most:.2f}x."


def larger_on_avx2(results):
    yield from _by_shape(results.sweep("avx2_larger*"))


def quality(results):
    cells = results.sweep("peers", "int8", "shapes*", "larger*", where=lambda cell: "quality" in cell.result)
    rows = []
    for model, alike in grouped(cells, _model).items():
        for bits, own in sorted(grouped(alike, bits_of).items(), key=lambda item: -int(item[0])):
            losses = _losses(results, own)
            systems = {title: losses.get(name, "") for name, title in ({"sglang": "Ours"} | PEERS).items()}
            rows.append({"Model": model, "Bits": bits} | systems)
    yield table(rows)


def other_families(results):
    rows, behind = [], []
    for model, cells in grouped(results.sweep("families_int4"), _model).items():
        (contest,), losses = _contests(cells), _losses(results, cells)
        if contest[0].estimate.value <= 1:
            behind.append(model)
        systems = {f"{title} KL": losses.get(name, "") for name, title in ({"sglang": "Our"} | PEERS).items()}
        rows.append({"Model": model} | _leads(contest) | systems)
    results.expect(behind == ["pythia-160m"], "We are behind on Pythia")
    yield table(rows)


def drafting(results):
    rows = []
    for name, cells in grouped(results.sweep("drafting*"), lambda cell: cell.workload).items():
        gain = Gain(the(cells, draft="lookup"), the(cells, draft="none"))
        rows.append({"Workload": code(name), "Speed with `draft=lookup`": gain.estimate.spelled()})
    yield table(rows)


def transformers_class(results):
    rows = []
    for shape, cells in grouped(results.sweep("model_impl"), _load).items():
        own, theirs = (the(cells, model_impl=name) for name in ("native", "transformers"))
        row = {"Shape": shape, "Our file, over the class": Gain(own, theirs).estimate.spelled()}
        for peer in having(cells, name="vllm"):
            row["The class, over vLLM"] = Gain(theirs, peer).estimate.spelled()
        rows.append(row)
    yield table(rows)


def leads_in_brief(results):
    usual, avx2, eight, large = map(_contests, results.each("peers", "avx2_peers", "int8", "larger*"))
    (bits,) = _precisions(usual)
    streams, batches = ([one for one in large if _is_stream(one) == wanted] for wanted in (True, False))
    yield f"""**Today's engines cache prefixes too.** We ran {_peers_of(usual)} on {number(len(usual))}
        workloads, and compare with the fastest on each. With no flags we are
        {bold(_span(usual) + " as fast")}, with a geometric mean of {_mean(usual)}, on a CPU where all compute
        at {bits} bits. At 8 bits the mean is {_mean(eight)}. On {_model(large[0][0].ours)} at
        {listed(sorted(_precisions(large), key=int))} bits, over the fastest of {_peers_of(large)}, it is
        {_span(batches)} for plain batches and {_span(streams)} for one stream. On another CPU, with only
        AVX2, the mean with no flags is {_mean(avx2)}. Our vLLM is a third party's CPU build.
        [Performance](docs/performance.md) has the CPUs, the intervals and the cost in quality."""


def _contests(cells):
    """For each load and precision, our gains over the peers that ran it, the fastest peer first.

    llama.cpp starts in float16 where the others start in float32, and that counts against us.
    """
    gains = [Gain(one.reference, one.cell) for one in speed_ups(cells) if one.cell.system in PEERS]
    alike = [
        one
        for one in gains
        if one.ours.is_own_engine
        and bits_of(one.ours) in (bits_of(one.baseline), bits_of(one.baseline).replace("16", "32"))
    ]
    if not alike:
        raise Missing(f"{cells[0].sweep} has no cell of {listed(PEERS, 'or')} beside ours")
    contests = grouped(alike, lambda one: (_load(one.ours), bits_of(one.ours))).values()
    by_bits = sorted(contests, key=lambda contest: -int(bits_of(contest[0].ours)))
    return [sorted(contest, key=lambda one: one.estimate.value) for contest in by_bits]


def _compared(contests, title="Workload"):
    yield _table(contests, title)
    mean = f"Over the fastest peer, the geometric mean is {bold(_mean(contests))}. "
    yield mean * (title == "Workload") + _standing(contests)
    yield from _caveats(contests)


def _by_shape(cells):
    yield from _compared(_contests(sorted(cells, key=_load)), "Shape")


def _table(contests, title):
    rows = []
    for contest in contests:
        ours = contest[0].ours
        rows.append(
            {title: _load(ours), "Bits": bits_of(ours)}
            | {"Our seconds": f"{geometric_mean(ours.by_round('duration_s').values()):.2f}"}
            | _leads(contest)
            | {"Share of the limit": f"{_share(ours):.0%}"}
        )
    return table(rows)


def _leads(contest):
    leads = {one.baseline.system: bold(one.estimate.spelled(), one is contest[0]) for one in contest}
    return {f"Over {peer}": leads.get(name, "") for name, peer in PEERS.items()}


def _share(cell):
    return least_limit(cell) / cell.metrics["duration_s"]


def _standing(contests):
    """In words, by the intervals."""

    def of(contest):
        low, high = contest[0].estimate.interval or (0, float("inf"))
        return "ahead" if low > 1 else "behind" if high < 1 else "open"

    found = grouped(contests, of)
    if list(found) == ["ahead"]:
        return "We are ahead of the fastest peer in every row, by more than the noise."
    names = {how: listed(_name(contest, contests) for contest in own) for how, own in found.items()}
    ahead = number(len(found.get("ahead", ())))
    return (
        f"We are ahead of the fastest peer in {ahead} of the {number(len(contests))} rows."
        + f" We are behind on {names.get('behind')}." * ("behind" in found)
        + f" The rounds do not show which is faster on {names.get('open')}." * ("open" in found)
    )


def _caveats(contests):
    for contest in contests:
        notes = []
        for ours, theirs in contest:
            peer, workload = PEERS[theirs.system], theirs.result["workload"]
            notes += [
                f"{peer} has {abs(more):.0%} {'more' if more > 0 else 'fewer'} {kind} tokens"
                for kind, more in unequal_work(theirs, ours)
            ]
            if workload["size"] < workload["full_size"]:
                notes.append(f"{peer} is compared on {workload['size']} of {workload['full_size']} programs")
            notes += [f"{peer} was cut short"] * (theirs.result["status"] != "ok")
        if notes:
            yield f"- On {_name(contest, contests)}, {'; '.join(notes)}."


def _name(contest, contests):
    return _load(ours := contest[0].ours) + f" at {bits_of(ours)} bits" * (len(_precisions(contests)) > 1)


def _precisions(contests):
    return {bits_of(contest[0].ours) for contest in contests}


def _is_stream(contest):
    return _load(contest[0].ours) == "one stream"


def _load(cell):
    shape = tuple(cell.config["workload"].get(name) for name in ("shared", "own", "output"))
    return SHAPES.get(shape, code(cell.workload))


def _losses(results, cells):
    found = {cell.system: cell.result["quality"] for cell in cells}
    results.expect(len({one["fingerprint"] for one in found.values()}) == 1, "the same tokens")
    return {name: _loss(**one) for name, one in found.items()}


def _loss(kl_divergence, top1_agreement, **_):
    return f"{Decimal(f'{kl_divergence:.2}'):f} ({top1_agreement:.1%})"


def _model(cell):
    return cell.result["model"]["path"].rpartition("/")[2].removesuffix("-Instruct")


def _peers_of(contests):
    ran = {one.baseline.system for contest in contests for one in contest}
    return listed(peer for name, peer in PEERS.items() if name in ran)


def _mean(contests):
    return f"{geometric_mean(contest[0].estimate.value for contest in contests):.2f}x"


def _span(contests):
    return span((contest[0].estimate.value for contest in contests), times)
