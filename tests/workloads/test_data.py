import pytest

from sglang_repro.harness.data.sources import DataSource
from sglang_repro.workloads import hellaswag, mmlu
from tests.support.data import write_data


@pytest.fixture
def local(tmp_path):
    return DataSource(str(write_data(tmp_path / "data")))


def test_an_option_that_is_none_or_spans_lines_reaches_the_prompt_as_written(local):
    task = mmlu.build(local, "small", None).tasks[1]
    assert (
        task.arguments["question"]
        == 'What is art test number 1?\nA. None\nB. two\nlines\nC. a "b", c\nD. é\nAnswer:'
    )
    assert task.arguments["examples"].count("Answer: ") == 5
    assert task.answer == "B"


def test_small_mmlu_takes_eight_of_each_subject_before_any_more(local):
    ids = [task.id for task in mmlu.build(local, "small", 17).tasks]
    assert ids == [*(f"{subject}/{n}" for subject in ("art", "law") for n in range(8)), "art/8"]


def test_hellaswag_does_not_score_its_examples(local):
    workload = hellaswag.build(local, "small", None)
    assert [task.arguments["opening"] for task in workload.tasks] == [
        f"Rowing: Boat {n}" for n in range(20, 26)
    ]
    assert workload.is_correct(workload.tasks[1], {"answer": " floats on."})
    assert not workload.is_correct(workload.tasks[0], {"answer": " floats on."})


@pytest.mark.parametrize("module", [mmlu, hellaswag])
def test_more_programs_than_the_data_has_or_no_data_is_an_error(module, local, tmp_path):
    with pytest.raises(ValueError, match=r"workload\.size=21 is more than"):
        module.build(local, "small", 21)
    with pytest.raises(ValueError, match=module.__name__.rpartition(".")[2]):
        module.build(DataSource(str(tmp_path)), "small", None)


@pytest.mark.parametrize(
    ("module", "file", "line", "cause"),
    [
        (mmlu, "mmlu/test/art_test.csv", "q,a,b,c,d,E", "art_test.csv, line 21: the answer must be"),
        (hellaswag, "hellaswag/hellaswag_val.jsonl", '{"endings": ["a"], "label": 1}', "line 27: 'label'"),
        (
            hellaswag,
            "hellaswag/hellaswag_val.jsonl",
            '{"endings": ["a"], "label": 0}',
            "line 27: 'activity_label'",
        ),
    ],
)
def test_a_bad_row_is_named(local, module, file, line, cause):
    with (local.directory / file).open("a") as opened:
        opened.write(line)
    with pytest.raises(ValueError, match=cause):
        module.build(local, "small", None)


@pytest.mark.parametrize(("module", "small", "paper"), [(mmlu, 32, 1369), (hellaswag, 32, 200)])
def test_real_data_gives_the_stated_sizes(data_dir, module, small, paper):
    sizes = [len(module.build(DataSource(str(data_dir)), scale, None).tasks) for scale in ("small", "paper")]
    assert sizes == [small, paper]


def test_all_of_real_mmlu_is_read(data_dir):
    source = DataSource(str(data_dir))
    assert len({task.id for task in mmlu.build(source, "paper", 14_042).tasks}) == 14_042
    assert not source.warnings
