"""A stand-in for a paid API: our own server in a process of its own, reached as any other would be."""

import re
import secrets
import sys
from dataclasses import replace

from sglang_repro.baselines.process import Child
from sglang_repro.lang.backends.endpoint import RuntimeEndpoint
from sglang_repro.lang.backends.openai import OpenAI
from sglang_repro.protocol import BackendError, SystemInfo


class OwnApi(OpenAI):
    def __init__(self, model_path: str) -> None:
        command = [sys.executable, "-m", "sglang_repro.serve", "port=0", f"model.path='{model_path}'"]
        key = secrets.token_hex()
        self._child = Child(command, environment={"SGLANG_REPRO_API_KEY": key}, is_offline=False)
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", self._child.log())):
            if self._child.wait(timeout=0.1) is not None:
                self._child.kill()
                raise BackendError(f"the server did not start: {self._child.last_words()}", self._child.log())
        super().__init__(model_path, base_url=f"{address[0]}/v1", api_key=key, stream=True)
        self._native = RuntimeEndpoint(address[0], key)

    def info(self) -> SystemInfo:
        return replace(super().info(), details={}, warnings=())

    def flush_cache(self) -> None:
        """Unlike a user's server, this one is the harness's to flush."""
        self._native.flush_cache()

    def shutdown(self) -> None:
        super().shutdown()
        self._native.shutdown()
        self._child.kill()
