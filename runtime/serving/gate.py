"""What every request passes first: the key, the limits on bodies, and a watch for either side ending."""

import asyncio
import hmac
from collections.abc import Awaitable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sglang_repro.protocol import Busy
from sglang_repro.runtime.serving import limits
from sglang_repro.runtime.serving.encoding import EVENT_STREAM
from sglang_repro.runtime.serving.errors import error_events, error_response

OPEN_PATHS = ("/health",)


@dataclass
class Gate:
    """In `request.state`, routes find `cleanup`, an ExitStack that unwinds however the request ends. They may
    set `is_checking`, and the `error_events` that end their stream. Every error is answered here.
    """

    app: ASGIApp
    api_key: str | None = field(repr=False)
    max_body_bytes: int
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    """Set it to end every request with an error."""
    _held_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        sent_headers: Headers | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal sent_headers
            await send(message)
            sent_headers = Headers(raw=message["headers"]) if "headers" in message else sent_headers

        state: dict[str, Any] = {"is_checking": False, "error_events": error_events}
        try:
            with ExitStack() as cleanup:
                scope["state"], state["cleanup"] = state, cleanup
                await _first([self._handle(scope, receive, send_and_note, cleanup), self._close()], cleanup)
        except Exception as error:
            if sent_headers is None:
                await error_response(error, is_checking=state["is_checking"])(scope, receive, send)
            elif sent_headers.get("content-type", "").startswith(EVENT_STREAM):
                await send({"type": "http.response.body", "body": state["error_events"](error)})
        return None

    async def _close(self) -> None:
        await self.closing.wait()
        raise HTTPException(503, "the server is shutting down")

    async def _handle(self, scope: Scope, receive: Receive, send: Send, cleanup: ExitStack) -> None:
        headers = Headers(scope=scope)
        self._check_key(scope["path"], headers)
        if (body := await self._read_body(headers, receive, cleanup)) is not None:
            inbox: asyncio.Queue[Message] = asyncio.Queue()
            inbox.put_nowait({"type": "http.request", "body": body})
            # After the body, the only message is that the client has hung up.
            await _first([self.app(scope, inbox.get, send), receive()], cleanup)

    def _check_key(self, path: str, headers: Headers) -> None:
        if self.api_key is None or path in OPEN_PATHS:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.encode("latin-1"), self.api_key.encode())
        if scheme.lower() != "bearer" or not is_right:
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive, cleanup: ExitStack) -> bytes | None:
        """None if the client hung up first."""
        body, held = bytearray(), 0

        def hold(size: int) -> None:
            nonlocal held
            self._held_bytes, held = self._held_bytes + size - held, size

        cleanup.callback(hold, 0)
        announced = int(headers.get("content-length", 0))
        while max(announced, len(body)) <= self.max_body_bytes:
            try:
                async with asyncio.timeout(limits.STALL_S):
                    message = await receive()
            except TimeoutError:
                reason = f"no more of the body came for {limits.STALL_S} s"
                raise HTTPException(408, reason, {"Connection": "close"}) from None
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if len(body) > limits.SMALL_BYTES:
                hold(len(body))
                if self._held_bytes > limits.HELD_BODIES * self.max_body_bytes:
                    raise Busy(f"the bodies in hand are over {limits.HELD_BODIES} times max_body_bytes")
            if not message.get("more_body") and len(body) <= self.max_body_bytes:
                return bytes(body)
        raise HTTPException(413, f"the body is larger than the limit of {self.max_body_bytes} bytes")


async def _first(rivals: list[Awaitable[object]], cleanup: ExitStack) -> None:
    """Ends as the first of them does. The others are cancelled with the rest of the request."""
    tasks = list(map(asyncio.ensure_future, rivals))
    for task in tasks:
        cleanup.callback(task.cancel)
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    next(task for task in tasks if task.done()).result()
