"""Replies as bytes, made a part at a time."""

import json
from collections.abc import AsyncIterator, Iterable
from typing import Any

from fastapi.responses import Response, StreamingResponse

EVENT_STREAM = "text/event-stream"
DONE = b"data: [DONE]\n\n"


def encode(content: Any) -> bytes:
    text = json.dumps(content, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # Which is JSON's own escape for a client's lone surrogate.


def array(items: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(items)


def json_response(content: bytes, beside: dict[str, Any] | None = None, name: str = "") -> Response:
    """From JSON that is encoded already: alone, or under a name beside other fields."""
    if beside:
        content = b"%b,%b:%b}" % (encode(beside)[:-1], encode(name), content)
    return Response(content, media_type="application/json")


def event(content: Any) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def event_stream(events: AsyncIterator[bytes]) -> StreamingResponse:
    async def ended() -> AsyncIterator[bytes]:
        async for one in events:
            yield one
        yield DONE

    return StreamingResponse(ended(), media_type=EVENT_STREAM)
