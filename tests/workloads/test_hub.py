"""The libraries `datasets` and `huggingface_hub`, against a stand-in on loopback."""

import os
import socket
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from huggingface_hub import constants

from sglang_repro.harness.data import downloads
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.workloads import (
    api_extraction,
    hellaswag,
    json_decode,
    json_object,
    llava_image,
    mmlu,
    proofread,
    rag,
    self_consistency,
    sharegpt,
    tree_of_thought,
)
from tests.support.commands import run
from tests.support.hub import publish, serving_hub, split_file, write_hub_data, write_split

MMLU_DEV, MMLU_TEST = "cais/mmlu/all/dev", "cais/mmlu/all/test"
HELLASWAG = "Rowan/hellaswag/data/validation"
GSM8K_TRAIN, GSM8K_TEST = "openai/gsm8k/main/train", "openai/gsm8k/main/test"
HOTPOTQA = "hotpotqa/hotpot_qa/distractor/validation"
LLAVA = "lmms-lab/llava-bench-in-the-wild/data/train"
SHAREGPT = "anon8231489123/ShareGPT_Vicuna_unfiltered/ShareGPT_V3_unfiltered_cleaned_split.json"
FILES = {
    mmlu: [split_file(MMLU_DEV), split_file(MMLU_TEST)],
    hellaswag: [split_file(HELLASWAG)],
    tree_of_thought: [split_file(GSM8K_TEST)],
    self_consistency: [split_file(GSM8K_TRAIN), split_file(GSM8K_TEST)],
    **{
        module: [split_file(HOTPOTQA)]
        for module in (rag, json_decode, json_object, api_extraction, proofread)
    },
    llava_image: [split_file(LLAVA)],
    sharegpt: [SHAREGPT],
}
each_workload = pytest.mark.parametrize("module", FILES, ids=lambda one: one.__name__.rpartition(".")[2])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_hub_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def point_at(point_at, monkeypatch, tmp_path):
    def point(url):
        point_at(url)
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", url)

    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    return point


@pytest.fixture
def hub(folder, tmp_path, point_at):
    with serving_hub(publish(folder, tmp_path / "hub")) as served:
        point_at(served.url)
        yield served


def assert_real(module, folder):
    source = DataSource(None)
    workload, local = (module.build(one, "small", None) for one in (source, DataSource(str(folder))))
    assert (source.origin, source.warnings) == ("hub", [])
    assert workload.tasks
    assert (workload.fingerprint(), workload.stand_in) == (local.fingerprint(), local.stand_in)


def assert_sample(module, cause):
    source = DataSource(None)
    workload, sample = (module.build(one, "small", 2) for one in (source, DataSource(None, is_sample=True)))
    assert (source.origin, workload.fingerprint()) == ("sample", sample.fingerprint())
    (warning,) = source.warnings
    assert cause in warning
    assert "synthetic sample" in warning


@each_workload
def test_the_hub_gives_the_folders_programs_from_only_the_files_they_use(module, hub, folder):
    assert_real(module, folder)
    assert hub.downloaded == FILES[module]


def test_line_ends_inside_mmlus_texts_are_those_of_the_folder(hub, folder):
    rows = pyarrow.parquet.read_table(hub.folder / split_file(MMLU_DEV)).to_pylist()
    for row in rows:
        row["choices"] = [option.replace("\n", "\r\n") for option in row["choices"]]
    write_split(hub.folder, MMLU_DEV, rows)
    assert_real(mmlu, folder)


def test_hf_endpoint_names_the_mirror(hub, folder, tmp_path):
    code = (
        "from sglang_repro.harness.data.sources import DataSource; from sglang_repro.workloads import mmlu\n"
        "print(mmlu.build(DataSource(None), 'small', None).fingerprint())"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = run(code, cwd=tmp_path, command=[sys.executable, "-c"], env=env)
    assert done.stdout.strip() == mmlu.build(DataSource(str(folder)), "small", None).fingerprint()


def test_a_split_may_have_many_shards(hub, folder):
    table = pyarrow.parquet.read_table(whole := hub.folder / split_file(HELLASWAG))
    whole.unlink()
    for shard in range(3):
        name = f"{HELLASWAG}-{shard:05}-of-00003-9d1c.parquet"
        pyarrow.parquet.write_table(table.slice(10 * shard, 10), hub.folder / name)
    assert_real(hellaswag, folder)


def test_no_other_host_is_asked(hub, folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("datasets.config.S3_DATASETS_BUCKET_PREFIX", f"{hub.url}/counter")
    assert_real(hellaswag, folder)
    assert not any("counter" in path for path in hub.asked)


def test_a_slow_hub_gives_real_data(hub, folder, monkeypatch):
    """Each answer takes longer than both our limit to connect and the client's limit for a first try."""
    monkeypatch.setattr(downloads, "CONNECT_TIMEOUT_S", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.delay_s = 0.15
    assert_real(hellaswag, folder)


@each_workload
def test_an_unreachable_hub_gives_the_sample_without_retries(module, point_at, closed_port, pauses):
    point_at(closed_port)
    assert_sample(module, "Connection refused")
    assert not pauses


def test_a_hub_that_never_answers_gives_the_sample(point_at, monkeypatch):
    monkeypatch.setattr(downloads, "ANSWER_TIMEOUT_S", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert_sample(mmlu, "timed out")


@pytest.mark.parametrize("status", [401, 403, 404, 503])
def test_a_hub_without_the_data_set_gives_the_sample(hub, status):
    (hub.folder / "cais").rename(hub.folder / "other")
    hub.refusal = status
    assert_sample(mmlu, str(status))


@pytest.mark.parametrize("module", [mmlu, sharegpt])
def test_a_cached_copy_needs_no_hub(module, hub, folder, monkeypatch):
    assert_real(module, folder)
    hub.asked.clear()
    assert_real(module, folder)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_real(module, folder)
    assert_sample(hellaswag, "offline mode")
    assert not hub.asked


def test_real_examples_are_not_mixed_with_synthetic_questions(hub, point_at, closed_port):
    downloads.hub_rows("openai/gsm8k", "main", "train")
    point_at(closed_port)
    with pytest.raises(ValueError, match="cannot be reached for openai/gsm8k"):
        self_consistency.build(DataSource(None), "small", None)


def test_a_download_that_breaks_off_is_an_error(hub, pauses):
    hub.cuts_downloads = True
    with pytest.raises(ValueError, match=f"{MMLU_DEV}.* could not be loaded"):
        mmlu.build(DataSource(None), "small", None)


def test_a_data_set_that_lacks_the_file_is_an_error(hub):
    (hub.folder / split_file(MMLU_TEST)).unlink()
    with pytest.raises(ValueError, match=f"{MMLU_TEST}.* could not be loaded"):
        mmlu.build(DataSource(None), "small", None)


@each_workload
def test_a_broken_file_is_an_error(module, hub):
    (hub.folder / FILES[module][-1]).write_text("<html>Please log in</html>")
    with pytest.raises(ValueError, match=FILES[module][-1].rpartition("/")[2].partition("-")[0]):
        module.build(DataSource(None), "small", None)


def test_deleting_a_broken_file_as_told_fetches_it_anew(hub, folder, tmp_path):
    assert_real(hellaswag, folder)
    (cached,) = tmp_path.glob("assets/**/*.parquet")
    cached.write_bytes(cached.read_bytes()[:100])
    with pytest.raises(ValueError, match="to fetch it anew") as raised:
        hellaswag.build(DataSource(None), "small", None)
    Path(str(raised.value).rpartition("; delete ")[2].removesuffix(" to fetch it anew")).unlink()
    assert_real(hellaswag, folder)


@pytest.mark.parametrize(
    ("module", "split", "column", "value", "cause"),
    [
        (mmlu, MMLU_TEST, "subject", None, "'subject' is missing"),
        (mmlu, MMLU_TEST, "subject", "music", "no examples of 'music'"),
        (mmlu, MMLU_TEST, "choices", None, "'choices' must"),
        (mmlu, MMLU_DEV, "choices", ["a", "b", "c", None], "'choices' must"),
        (mmlu, MMLU_TEST, "answer", -1, "'answer' must"),
        (mmlu, MMLU_TEST, "answer", 4, "'answer' must"),
        (mmlu, MMLU_TEST, "answer", "A", "'answer' must"),
        (hellaswag, HELLASWAG, "label", "", "'label' must"),
        (hellaswag, HELLASWAG, "endings", None, "'endings' must"),
        (tree_of_thought, GSM8K_TEST, "answer", None, "'answer' is missing"),
        (rag, HOTPOTQA, "context", {"title": ["a"]}, "'context' must"),
        (llava_image, LLAVA, "image", None, "'image' must"),
        (llava_image, LLAVA, "image", {"bytes": b"text"}, "is none of"),
        (llava_image, LLAVA, "question", None, "'question' is missing"),
    ],
)
def test_a_wrong_or_missing_column_is_named(hub, module, split, column, value, cause):
    rows = pyarrow.parquet.read_table(hub.folder / split_file(split)).drop_columns(column).to_pylist()
    write_split(hub.folder, split, rows if value is None else [row | {column: value} for row in rows])
    with pytest.raises(ValueError, match=rf"{split}-\*.parquet, row \d+.*{cause}"):
        module.build(DataSource(None), "small", None)


def test_an_empty_split_is_an_error(hub):
    write_split(hub.folder, HELLASWAG, [])
    with pytest.raises(ValueError, match=f"{HELLASWAG}.* could not be loaded"):
        hellaswag.build(DataSource(None), "small", None)
