"""What every request passes first: the key, the size limit, and a watch for the client hanging up."""

import asyncio
import hmac
from contextlib import ExitStack
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sglang_repro.runtime.serving.errors import error_response

OPEN_PATHS = ("/health",)


@dataclass
class Gate:
    """Routes find an ExitStack at `request.state.cleanup`, which unwinds however the request ends."""

    app: ASGIApp
    api_key: str | None
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            self._check_key(scope["path"], headers)
            body = await self._read_body(headers, receive)
        except HTTPException as error:
            return await error_response(error)(scope, receive, send)
        if body is None:
            return None

        inbox: asyncio.Queue[Message] = asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": body})
        with ExitStack() as cleanup:
            scope["state"] = {**scope.get("state", {}), "cleanup": cleanup}
            handling = asyncio.ensure_future(self.app(scope, inbox.get, send))
            hang_up = asyncio.ensure_future(receive())  # After the body, there is no other message.
            cleanup.callback(hang_up.cancel)
            cleanup.callback(handling.cancel)
            await asyncio.wait([handling, hang_up], return_when=asyncio.FIRST_COMPLETED)
            return handling.result() if handling.done() else None

    def _check_key(self, path: str, headers: Headers) -> None:
        if self.api_key is None or path in OPEN_PATHS:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(
            key.encode("latin-1"), self.api_key.encode()
        ):
            raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes | None:
        """None if the client hung up first."""
        body = bytearray()
        announced = int(headers.get("content-length", 0))
        while max(announced, len(body)) <= self.max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= self.max_body_bytes:
                return bytes(body)
        raise HTTPException(413, f"the body is larger than the limit of {self.max_body_bytes} bytes")
