"""A Ray cluster that is already running, and Hydra's launcher."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import read_result, run
from tests.support.peers import peer_python

pytestmark = pytest.mark.peers
# As a local Ray starts: `ray start` would ask the clouds' metadata addresses where it runs.
HEAD = """
import sys, ray
from sglang_repro.runtime.parallel.cluster import connect
connect(None, cpus=2)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def tiny(tiny_model):
    return [f"model.path={tiny_model}", "data.sample=true", "repeats=1", "out=out"]


def test_replicas_join_a_cluster_by_address_and_leave_it_running(tiny, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        done = run(*tiny, "system.replicas=2", f"system.ray_address={address}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        assert head.poll() is None
    calls = read_result(tmp_path / "out")[0]["counts"]["calls_per_replica"]
    assert (len(calls), sum(calls)) == (2, 32)


def test_the_launchers_cells_never_share_a_machine_and_their_results_come_home(tiny, tmp_path):
    python = peer_python("ray-launcher", "--no-deps hydra-ray-launcher", "boto3 cloudpickle")
    (plugin,) = python.parents[1].glob("lib/*/site-packages")
    (tmp_path / "stamp.py").write_text(
        "import os, time\n"
        "class Stamp:\n"
        "    def priority(self, sequence, cached_tokens):\n"
        f"        print(os.getpid(), file=open({str(tmp_path / 'turns')!r}, 'a'))\n"
        "        time.sleep(0.02)\n"
        "        return 0\n"
    )
    sweep = ["-m", "hydra/launcher=ray", "system.cache=radix,none", "system.schedule=stamp.Stamp"]
    done = run(*sweep, *tiny, cwd=tmp_path, env=os.environ | {"PYTHONPATH": f"{plugin}:{tmp_path}"})
    assert done.returncode == 0, done.stderr
    cached, uncached = (read_result(tmp_path / "out" / f"{n}_mmlu_sglang")[0] for n in range(2))
    assert cached["metrics"]["hit_rate"] > uncached["metrics"]["hit_rate"] == 0
    assert "not in alternating rounds" in done.stdout
    turns = (tmp_path / "turns").read_text().split()
    assert len(set(turns)) == 2
    assert turns == sorted(turns, key=turns.index)
