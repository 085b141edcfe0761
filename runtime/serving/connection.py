"""A connection that ends when its client stops reading. A route could only leave it open, with its buffer."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from sglang_repro.runtime.serving import limits

# The system's own may take megabytes, behind which no reader's progress would show.
SEND_BUFFER_BYTES = 2**17


class Connection(H11Protocol):
    _watch: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
        super().connection_made(transport)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._require_progress(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._watch:
            self._watch.cancel()

    def _require_progress(self, before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == before:
            self.transport.abort()
        elif unsent:
            self._watch = self.loop.call_later(limits.STALL_S, self._require_progress, unsent)
