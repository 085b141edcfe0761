"""The limits of a container, in a copy of the files where Linux shows them."""

import pytest
import torch

import sglang_repro as sgl
from sglang_repro.inputs import machine
from sglang_repro.runtime.kernels.cpu import runnable_builds
from sglang_repro.runtime.worker import capacity
from sglang_repro.runtime.worker.threads import default_threads
from tests.support.checkpoints import write_checkpoint

GROUPS = "sys/fs/cgroup"


@pytest.fixture
def show(tmp_path, monkeypatch):
    """Four cores, whose second threads are CPUs 4 to 7."""
    monkeypatch.setattr(machine, "ROOT", tmp_path / "root")
    monkeypatch.setattr(machine, "allowed_cpus", lambda: list(range(8)))

    def show(files):
        for name, text in files.items():
            (machine.ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (machine.ROOT / name).write_text(f"{text}\n")

    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    show(
        {topology.format(cpu): f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)}
        | {"proc/self/cgroup": "0::/pod/box"}
    )
    return show


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, [0, 1, 2, 3]),
        ({f"{GROUPS}/cpu.max": "max 100000"}, [0, 1, 2, 3]),
        ({f"{GROUPS}/cpu.max": "250000 100000"}, [0, 1]),
        ({f"{GROUPS}/pod/cpu.max": "50000 100000", f"{GROUPS}/pod/box/cpu.max": "300000 100000"}, [0]),
        (
            {
                "proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box",
                f"{GROUPS}/cpu,cpuacct/cpu.cfs_quota_us": 300000,
                f"{GROUPS}/cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            [0, 1, 2],
        ),
    ],
)
def test_cores_follow_the_topology_and_the_quota(show, files, cores):
    show(files)
    assert machine.usable_cores() == cores


def test_cores_follow_the_affinity(show, monkeypatch):
    monkeypatch.setattr(machine, "allowed_cpus", lambda: [1, 5, 6])
    assert machine.usable_cores() == [1, 6]


def test_an_engine_takes_no_more_threads_than_that_unless_told_to(show, tiny_model, monkeypatch):
    show({f"{GROUPS}/cpu.max": "100000 100000"})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with sgl.Engine(tiny_model) as engine:
        assert engine.info().details["threads"] == 1
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    assert default_threads() == torch.get_num_threads()


@pytest.mark.skipif(not runnable_builds(), reason="the extension is not built")
def test_the_memory_guard_follows_the_limit_and_the_precision_in_use(show, tiny_model, tmp_path):
    wide = write_checkpoint(tmp_path / "wide", dtype=torch.float32, intermediate_size=4000)
    narrow = write_checkpoint(tmp_path / "narrow", dtype=torch.bfloat16, intermediate_size=4000)
    show({f"{GROUPS}/pod/memory.max": capacity.SPARE_CPU_BYTES + 5 * 10**6, f"{GROUPS}/memory.max": "max"})
    with sgl.Engine(narrow, dtype="float32") as engine:  # 3.6 MB of weights, and 384 bytes a token.
        assert 3000 < engine.stats()["kv_tokens"] < 4000
        assert "Memory is short" in engine.info().warnings[0]
    with pytest.raises(ValueError, match="kv_tokens=5000 does not fit"):
        sgl.Engine(narrow, dtype="float32", kv_tokens=5000)
    for model, kernels in ((wide, "cpu"), (narrow, "reference")):
        with pytest.raises(ValueError, match=r"the weights .* need"):
            sgl.Engine(model, dtype="float32", kernels=kernels)
