"""A baseline's process, with whatever it starts. None outlives the harness."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    # Without these, vLLM and SGLang find their address by opening a socket toward a public one.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": LOOPBACK,
    "NCCL_SOCKET_IFNAME": LOOPBACK,
}
EXIT_S = 60


class Child:
    def __init__(
        self,
        command: Sequence[object],
        *,
        cwd: Path | None = None,
        environment: Mapping[str, str] | None = None,
        pass_fds: Sequence[int] = (),
        is_offline: bool = True,
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as this object)
        self._final_log: str | None = None
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        watched, self._lifeline = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("guard.py"), str(watched), *map(str, command)],
            cwd=cwd,
            env={
                **inherited,
                **PRIVATE,
                **({"HF_HUB_OFFLINE": "1"} if is_offline else {}),
                **(environment or {}),
            },
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            pass_fds=[watched, *pass_fds],
            start_new_session=True,
        )
        os.close(watched)

    def wait(self, timeout: float) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def log(self) -> str:
        if self._final_log is not None:
            return self._final_log
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 2**20, max(0, size - 2**20)).decode(errors="replace")

    def last_words(self) -> str:
        """From its last line about an error on, since the cause may come lines later."""
        lines = self.log().strip().splitlines()[-30:] or ["it wrote nothing"]
        start = max((at for at, line in enumerate(lines) if re.search("(?i)error", line)), default=-1)
        return " ".join(" ".join(lines[start:]).split())[:500]

    def peak_memory_mb(self) -> float | None:
        """Summed over its processes, on Linux."""
        peaks = []
        for number in self._group():
            with suppress(OSError):
                peaks += re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{number}/status").read_text())
        return sum(map(int, peaks)) * 1024 / 1e6 if peaks else None

    def set_paused(self, paused: bool) -> None:
        if self._final_log is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGSTOP if paused else signal.SIGCONT)
                os.kill(self._process.pid, signal.SIGCONT)  # The guard stays on watch.

    def kill(self) -> None:
        """Returns once all have gone: a GPU's memory comes free only then, which can take seconds."""
        if self._final_log is None:
            group = self._group()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            deadline = time.monotonic() + EXIT_S
            while any(map(_holds_memory, group)) and time.monotonic() < deadline:
                time.sleep(0.01)
            self._final_log = self.log()
            self._log.close()
            os.close(self._lifeline)

    def _group(self) -> list[int]:
        """All its processes but the guard."""
        found = []
        for number in psutil.pids():
            with suppress(OSError):
                found += [number] * (number != self._process.pid == os.getpgid(number))
        return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def _holds_memory(number: int) -> bool:
    """A process shows as a zombie once its first thread has ended, while the others may still be at it."""
    try:
        process = psutil.Process(number)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.Error:
        return False
