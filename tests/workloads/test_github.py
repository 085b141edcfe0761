"""Files at pinned commits, from a stand-in for GitHub on loopback."""

import hashlib
from dataclasses import replace

import pytest
from huggingface_hub import constants

from sglang_repro.harness.data.downloads import GITHUB_MIRROR
from sglang_repro.harness.data.sources import DataSource
from sglang_repro.workloads import json_decode, llm_judge, react, skeleton_of_thought
from sglang_repro.workloads.sources import github
from tests.support.hub import serving_hub

ESSAY = b'"An essay of ours."\n'


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with serving_hub(tmp_path / "github") as served:
        monkeypatch.setenv(GITHUB_MIRROR, served.url)
        yield served


def upload(mirror, file, content):
    path = mirror.folder / file.repository / file.commit / file.name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.fixture
def essay(mirror, monkeypatch):
    file = replace(github.ARTICLES, sha256=hashlib.sha256(ESSAY).hexdigest())
    monkeypatch.setattr(github, "ARTICLES", file)
    upload(mirror, file, ESSAY)
    return file


def articles():
    source = DataSource(None)
    return [task.arguments["article"] for task in llm_judge.build(source, "small", None).tasks], source


@pytest.mark.parametrize("module", [react, llm_judge, skeleton_of_thought])
def test_the_real_files_pass_their_checksums_and_give_the_folders_programs(module, mirror, data_dir):
    upload(mirror, github.REACT_EXAMPLES, (data_dir / "react/prompts_naive.json").read_bytes())
    upload(mirror, github.REACT_TRACES, (data_dir / "react/hotpotqa_100.jsonl").read_bytes())
    upload(mirror, github.ARTICLES, (data_dir / "llm_judge/articles.jsonl").read_bytes())
    # A later commit ended its last line.
    upload(mirror, github.TOPICS, (data_dir / "tip_suggestion/topic.jsonl").read_bytes().rstrip() + b"\n")
    source = DataSource(None)
    fetched, local = (module.build(one, "paper", None) for one in (source, DataSource(str(data_dir))))
    assert (source.origin, source.warnings, fetched.fingerprint()) == ("hub", [], local.fingerprint())


def test_a_file_is_fetched_once_and_again_if_its_copy_is_damaged(mirror, essay):
    assert articles()[0] == articles()[0] == ["An essay of ours."]
    assert len(mirror.downloaded) == 1
    essay.fetch().write_bytes(ESSAY[:5])
    assert articles()[0] == ["An essay of ours."]


def test_other_content_is_an_error_and_is_not_kept(mirror, essay, tmp_path):
    upload(mirror, essay, b'"Please log in."\n')
    with pytest.raises(ValueError, match=f"articles.jsonl has the SHA-256 .*, not {essay.sha256}"):
        articles()
    assert not list((tmp_path / "cache").rglob("articles*"))


@pytest.mark.parametrize("cause", ["404", "Connection refused", "offline mode"])
def test_without_the_file_the_sample_runs_with_a_warning(cause, mirror, closed_port, monkeypatch):
    if cause == "Connection refused":
        monkeypatch.setenv(GITHUB_MIRROR, closed_port)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "offline mode")
    _, source = articles()
    assert source.origin == "sample"
    assert cause in source.warnings[0]
    assert bool(mirror.asked) == (cause == "404")


def test_json_decode_reads_the_city_pages(data_dir):
    workload = json_decode.build(DataSource(str(data_dir)), "small", None)
    assert [task.arguments["page"].split()[0] for task in workload.tasks] == ["Atlanta", "Beijing"]
    assert workload.stand_in is None
