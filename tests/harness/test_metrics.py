import pytest

from sglang_repro.harness.data.workload import Task
from sglang_repro.harness.load.driver import Outcome, Repeat
from sglang_repro.harness.measure.metrics import measure, medians
from sglang_repro.harness.measure.records import build_result
from sglang_repro.protocol import CallRecord, Generation, Span, Usage
from sglang_repro.results.folder import ResultFolder


def outcome(answer, start, end, usage, error=None):
    call = CallRecord(Generation(answer, "length", usage, first_token_at=start + 1), start, end)
    return Outcome(Task("id", None, {}, "A"), {"answer": answer}, [call], start, end, error)


def measured(*outcomes, interrupted=False):
    repeat = Repeat(list(outcomes), 100.0, interrupted, {"forward_passes": 9})
    return measure(repeat, lambda task, variables: variables["answer"] == task.answer, 1.0)


GOOD, WRONG = outcome("A", 100, 103, Usage(10, 0, 3)), outcome("B", 101, 108, Usage(30, 10, 3))
FAILED = outcome("A", 100, 110, Usage(99, 99, 99), error="ValueError: no")


def test_a_failed_program_takes_time_and_adds_nothing():
    figures = measured(GOOD, WRONG, FAILED)
    metrics, counts = figures["metrics"], figures["counts"]
    assert (metrics["programs_per_s"], metrics["output_tokens_per_s"]) == (0.2, 0.6)
    assert (metrics["hit_rate"], metrics["accuracy"]) == (0.25, 0.5)
    assert (metrics["latency_s"]["mean"], metrics["ttft_s"]["p99"], metrics["tpot_s"]["p50"]) == (5, 1, 2)
    assert (counts["programs"], counts["failed"], counts["calls"], counts["forward_passes"]) == (3, 1, 2, 9)


def test_a_count_of_0_that_a_server_leaves_out_is_0_once_it_has_reported_a_hit():
    silent, hit = (outcome("A", 100, 102, Usage(5, cached, 1)) for cached in (None, 4))
    assert [measured(silent, one)["metrics"]["hit_rate"] for one in (hit, silent)] == [0.4, None]


def test_what_a_system_does_not_report_is_null():
    figures = measured(GOOD, outcome("A", 100, 102, Usage(prompt_tokens=5)))
    assert figures["counts"]["prompt_tokens"] == 15
    assert figures["counts"]["cached_tokens"] is figures["counts"]["preemptions"] is None
    assert figures["metrics"]["hit_rate"] is figures["metrics"]["optimal_hit_rate"] is None


def test_medians_keep_the_shape():
    records = [{"a": {"b": 1.0}, "c": [n], "d": None} for n in (9, 1, 4)]
    assert medians(records) == {"a": {"b": 1.0}, "c": [4], "d": None}


@pytest.mark.parametrize(
    ("repeats", "status"),
    [
        ([[GOOD], [GOOD]], "ok"),
        ([[GOOD]], "partial"),
        ([[GOOD], [FAILED]], "partial"),
        ([[FAILED]] * 2, "failed"),
    ],
)
def test_status(repeats, status):
    assert build_result({}, [measured(*outcomes) for outcomes in repeats], planned=2)["status"] == status


def test_a_repeat_that_was_cut_short_stays_out_of_the_medians():
    result = build_result({}, [measured(GOOD, WRONG), measured(GOOD, interrupted=True)], planned=2)
    assert (result["status"], result["counts"]["programs"], len(result["repeats"])) == ("partial", 2, 2)


def test_so_does_one_in_which_the_system_was_down():
    alone, beside = (build_result({}, [measured(GOOD), *more], 2) for more in ([], [measured(FAILED)]))
    assert (beside["metrics"], beside["counts"]["failed"]) == (alone["metrics"], 1)


@pytest.mark.parametrize(("name", "status"), [("lost_replicas", "partial"), ("retried_calls", "ok")])
def test_no_median_hides_what_befell_one_repeat_of_four(name, status):
    repeats = [measure(Repeat([GOOD], 100.0, False, {name: count}), None, None) for count in (0, 1, 0, 0)]
    result = build_result({}, repeats, planned=4)
    assert (result["counts"][name], result["status"]) == (1, status)


def test_nor_a_failure():
    repeats = [measured(GOOD), measured(FAILED), measured(GOOD)]
    assert build_result({}, repeats, planned=3)["counts"]["failed"] == 1


def test_the_wait_for_an_overlapped_pass_is_no_batch():
    spans = [Span("model", 0, 1, 8, 8), Span("model", 1, 2), Span("model", 2, 3, 4, 4), Span("model", 3, 4)]
    assert measure(Repeat([GOOD], 100.0, False, {}, spans=spans), None, None)["metrics"]["batch_size"] == 6


def test_two_runs_cannot_share_a_folder(tmp_path):
    with ResultFolder(tmp_path / "out"), pytest.raises(ValueError, match="never overwritten"):
        ResultFolder(tmp_path / "out").__enter__()
    assert not (tmp_path / "out").exists()


def test_a_failed_write_leaves_the_last_result_whole(tmp_path, monkeypatch):
    with ResultFolder(tmp_path) as folder:
        folder.write({"n": 1}, [{"id": 1}])
        before = {file.name: file.read_text() for file in tmp_path.iterdir()}
        monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            folder.write({"n": 2}, [{"id": 2}])
        assert {file.name: file.read_text() for file in tmp_path.iterdir()} == before
