"""A user's back end is measured whether or not it inherits from ours, and with any of the capabilities."""

import subprocess
import sys
from multiprocessing import Pipe
from pathlib import Path

import pytest

import sglang_repro
from sglang_repro.protocol import GenerateRequest, Generation, Usage
from tests.support.commands import call, read_result

OWN = """
import sglang_repro as sgl
from sglang_repro.protocol import Ceilings, Clock, Span, SystemInfo, finished

def reply(broken):
    if broken:
        raise sgl.BackendError("it broke")
    return sgl.Generation("A", "length", sgl.Usage(9, 0, 1))

class Duck:
    def __init__(self, broken=False): self._broken = broken
    @property
    def clock(self): return Clock()
    def submit_generate(self, request, on_progress=None): return finished(reply(self._broken))
    def submit_score(self, request): raise sgl.Unsupported("no scores")
    def submit_hint(self, prefix, visuals=()): return finished()
    def render_chat(self, messages, *, add_generation_prompt): return ""
    def info(self): return SystemInfo(None, None, None, {"path": "mine"}, in_process=False)
    def stats(self): return {}
    def timings(self): return {}
    def flush_cache(self): pass
    def shutdown(self): pass

class Simple(sgl.SimpleBackend):
    def __init__(self, broken=False):
        super().__init__()
        self._broken = broken
    def generate(self, request): return reply(self._broken)

class Capable:
    lacks = {"images": "it is blind"}
    def record_steps(self): return lambda: [Span("model", 0, 1, 1, 1, 4, 4)]
    def ceilings(self): return Ceilings(8, 2)
    def set_paused(self, paused): print(f"paused={paused}")
    def log(self): return "last words"
    def peak_memory_mb(self): return 12.5

class Heir(Duck, sgl.Backend): pass
class CapableDuck(Capable, Duck): pass
class CapableSimple(Capable, Simple): pass

def make_duck(broken=False): return Duck(broken)
"""


def run_own(name, folder, *overrides):
    (folder / "own_systems.py").write_text(OWN)
    own = ["system=custom", f"system._target_=own_systems.{name}", "data.sample=true", "workload.size=2"]
    return call("run", *own, "repeats=1", *overrides, cwd=folder)


@pytest.mark.parametrize("name", ["Heir", "make_duck", "Simple", "CapableDuck", "CapableSimple"])
def test_a_capability_is_used_if_it_is_there(name, tmp_path):
    is_capable = name.startswith("Capable")
    done = run_own(name, tmp_path, "out=good")
    assert done.returncode == 0, done.stderr
    metrics = read_result(tmp_path / "good")[0]["metrics"]
    assert (metrics["peak_rss_mb"], metrics["roofline"]["bytes_per_s"], "paused=False" in done.stdout) == (
        (12.5, 2, True) if is_capable else (None, None, False)
    )
    assert "it broke" in run_own(name, tmp_path, "+system.broken=true", "out=bad").stderr
    assert [log.read_text() for log in tmp_path.glob("bad/system.log")] == ["last words"] * is_capable


def test_what_a_class_lacks_is_refused_before_it_starts(tmp_path):
    done = run_own("CapableDuck", tmp_path, "workload=llava_image", "+system.no_such_argument=1", "out=out")
    assert done.stderr.splitlines()[-1] == "error: it is blind"


def test_a_worker_loads_the_protocol_with_the_standard_library_alone(tmp_path):
    package = Path(sglang_repro.__file__).parent
    workers = tmp_path / "baselines" / "workers"
    workers.mkdir(parents=True)
    (tmp_path / "protocol").symlink_to(package / "protocol")
    (workers / "link.py").symlink_to(package / "baselines" / "workers" / "link.py")
    (workers / "on_echo.py").write_text(
        "from sglang_repro.protocol import Generation, Usage\n"
        "def serve(link, request):\n"
        "    link.reply(0, Generation(request.prompt, 'stop', Usage()))\n"
    )
    (theirs_in, out), (answers, theirs_out) = Pipe(duplex=False), Pipe(duplex=False)
    out.send({"request": GenerateRequest("hello")})
    pipes = [theirs_in.fileno(), theirs_out.fileno()]
    script = [sys.executable, "-I", "-S", package / "baselines" / "workers"]
    subprocess.run([*script, "echo", *map(str, pipes), tmp_path], pass_fds=pipes, check=True)
    assert answers.recv() == (0, Generation("hello", "stop", Usage()))


def test_a_target_that_does_not_exist_gets_one_line(tmp_path):
    done = run_own("Nobody", tmp_path, "out=out")
    assert (done.returncode, done.stderr.count("error: "), "own_systems.Nobody" in done.stderr) == (
        1,
        1,
        True,
    )
