import itertools

import pandas as pd
import pytest
import yaml

from sglang_repro.runtime.simulation import operators
from sglang_repro.runtime.simulation.cards import CARDS, FOLDER, PRECISIONS, load_card
from sglang_repro.runtime.simulation.fit_cards import fit_card
from sglang_repro.runtime.simulation.operators import Curve

SHEET = """memory_bytes: 24e9
memory_bytes_per_s: 1e12
bfloat16_flops: 165e12
link_bytes_per_s: 32e9
host_bytes_per_s: 32e9
borrows: l40s
"""


def card_from(tmp_path, text):
    (path := tmp_path / "mine.yaml").write_text(text)
    return load_card(str(path))


def test_a_fit_finds_the_curve_that_made_its_timings_and_the_rest_is_borrowed(tmp_path):
    true, shapes = (
        Curve(4, 0.6, 0.8, 200, 1.5),
        itertools.product([1, 64, 512, 8192], [512, 8192], [512, 4096]),
    )
    rows = [
        ("bfloat16", *shape, 1e6 * true.seconds(operators.product(*shape, 2), 165e12, 1e12))
        for shape in shapes
    ]
    gemm = pd.DataFrame(rows, columns=["dtype", "m", "n", "k", "time_us"])
    card = card_from(tmp_path, fit_card(yaml.safe_load(SHEET), {"gemm": gemm}))
    unseen = operators.product(200, 2048, 2048, 2)
    assert card.kernel("product")(unseen) == pytest.approx(true.seconds(unseen, 165e12, 1e12), rel=0.03)
    wanted = ("product", "bfloat16"), ("product", "fp8"), ("all_reduce", "4"), ("decode_mla", "bfloat16")
    assert [card.kernel(*one).stand_in for one in wanted] == [None, "product.bfloat16", "l40s", "l40s"]


@pytest.mark.parametrize("name", CARDS)
def test_every_shipped_card_has_every_operator_in_every_precision(name):
    card, work = load_card(name), operators.product(64, 4096, 4096, 2)
    for operator in {key.split(".")[0] for key in load_card("h100").curves}:
        for variant in ("2", "4", "8") if operator == "all_reduce" else PRECISIONS:
            assert 1e-6 < card.kernel(operator, variant)(work) < 0.1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not map"),
        ("a: [", "cannot read"),
        (SHEET.replace("24e9", "lots"), "memory_bytes must be a number above 0, not 'lots'"),
        (SHEET.replace("bfloat16_flops", "flops"), "flops is not known"),
        (SHEET.replace("l40s", "tpu"), "can borrow only from a100"),
        (SHEET + "operators: {product.fp8: {launch_us: 1}}", "compute_share of product.fp8"),
        (SHEET.replace("borrows: l40s", ""), "no constants for product.bfloat16"),
    ],
)
def test_a_bad_card_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=cause):
        card_from(tmp_path, text).kernel("product")


def test_the_shipped_constants_are_those_of_a_refit(data_dir, tmp_path):
    tables = {path.stem: pd.read_csv(path) for path in (data_dir / "gpu/operators").glob("*.csv")}
    own = {name: table[table.hardware == "a100"] for name, table in tables.items()}
    refit = card_from(tmp_path, fit_card(yaml.safe_load((FOLDER / "a100.yaml").read_text()), own))
    shipped = load_card("a100")
    assert refit.curves.keys() == shipped.curves.keys()
    for key, curve in shipped.curves.items():
        assert refit.curves[key][:3] == pytest.approx(curve[:3], rel=0.05), key
