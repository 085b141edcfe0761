"""No password or key gets into a result, a report, a publication or a message."""

import json

import pytest

from sglang_repro.results.secrets import without_secrets
from tests.lang.backends.scripted_api import scripted_api, words
from tests.support.commands import call
from tests.support.results import copy_of_fixture

SECRET = "s3cr3t"


def leaks(folder, *commands):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    files = [path for path in paths if SECRET.encode() in bytes(path) + path.read_bytes()]
    return files + [done.stdout + done.stderr for done in commands if SECRET in done.stdout + done.stderr]


@pytest.mark.parametrize(
    "value",
    [
        "cannot reach (http://bob:s3cr3t@host:80/v1).",
        "'http://a:s3cr3t@one/v1','https://two/v1?sig=s3cr3t'",
        "system.base_url=bob:s3cr3t@host/v1",
        "system.flush_url='http://bob:a s3cr3t@host/flush'",
        "+system.api_key=a,s3cr3t",
        "+system.default_headers.X-Mine=s3cr3t",
        "+system={label:a,token:s3cr3t}",
        "it failed: serve --api-key s3cr3t --port 80",
        "Authorization: Bearer s3cr3t",
        {"command": ["serve", "--hf-token", "s3cr3t"]},
        {"env": {"HF_TOKEN": "s3cr3t", "GATEWAY_KEY": "s3cr3t"}},
        {"default_headers": {"X-Mine": "s3cr3t"}},
    ],
)
def test_a_secret_is_taken_out(value):
    assert SECRET not in str(cleaned := without_secrets(value))
    assert without_secrets(cleaned) == cleaned


def test_other_settings_stay():
    settings = {"kv_tokens": 8, "tokenizer": "a/b", "base_url": "http://[::1]:80/v1", "api_key": None}
    settings |= {"sort_key": "age", "line": "system.cache=radix,none", "note": "at 10:30, ask a@b.example"}
    assert without_secrets(settings) == settings


def test_a_sweep_keeps_none_and_is_still_resumed(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)
    with scripted_api(lambda body: words(body["max_tokens"]) if body.get("stream") else {}) as (url, _):
        secret_url = url.replace("://", f"://bob:{SECRET}@")
        sweep = ["-m", "system=openai", f"system.base_url={secret_url}", "system.label=${system.base_url}"]
        sweep += ["+system.api_key=${oc.env:MY_KEY}", f"+system.default_headers={{X-Mine:{SECRET}}}"]
        sweep += ["workload=shared_prefix", "workload.size=1", "repeats=1", "hydra.output_subdir=hydra"]
        done = [call("run", *sweep, "out=out", *more, cwd=tmp_path) for more in ([], ["resume=true"])]
    assert [one.returncode for one in done] == [0, 0], done
    assert url in (tmp_path / "out" / "multirun.yaml").read_text()
    named = call("run", *sweep, "hydra.sweep.subdir=${hydra.job.override_dirname}", cwd=tmp_path)
    shown = call("run", *sweep[1:], "--cfg", "job", "--resolve", cwd=tmp_path)
    mistyped = call("run", f"system.base_url={secret_url}?key={SECRET} x", cwd=tmp_path)
    assert [one.returncode for one in (named, shown, mistyped)] == [1, 0, 1]
    assert leaks(tmp_path, *done, named, shown, mistyped) == []


def test_one_that_was_stored_reaches_no_report_or_publication(tmp_path):
    url = f"http://bob:{SECRET}@127.0.0.1:8000/v1"

    def change(result):
        result["config"]["system"] |= {"base_url": url, "label": url, "api_key": SECRET}
        result["system"]["base_url"], result["warnings"] = url, [f"{url} is slow"]

    folder = copy_of_fixture(tmp_path / "runs" / "a", change).parent
    line = {"id": "a", "repeat": 0, "variables": {}, "error": f"BackendError: {url} is down"}
    (folder / "programs.jsonl").write_text(json.dumps(line))
    done = call("report", "runs", "--publish", "public", cwd=tmp_path)
    assert "http://127.0.0.1:8000/v1" in (tmp_path / "public" / "report" / "results.csv").read_text()
    assert leaks(tmp_path / "public", done) == []
