"""Every failure in OpenAI's shape, on every route."""

import logging
from collections.abc import Iterable
from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from sglang_repro.protocol import Busy, ContextLengthExceeded, Unsupported
from sglang_repro.runtime.serving.encoding import DONE, event

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ModelNotFound(HTTPException):
    def __init__(self, name: str, known: Iterable[str]) -> None:
        super().__init__(404, f"there is no model {name[:200]!r}; there are {', '.join(known)}")


_CODES = {ContextLengthExceeded: "context_length_exceeded", ModelNotFound: "model_not_found"}


def describe(error: Exception, *, is_checking: bool = False) -> tuple[int, dict[str, Any]]:
    """A ValueError is the client's only while its request is being checked. Later it is a bug of ours."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, Busy):
        status, message = 429, str(error)
    elif isinstance(error, ValueError if is_checking else Unsupported):
        status, message = 400, str(error)
    else:
        status, message = 500, f"{type(error).__name__}: {error}"
        logging.getLogger(__name__).error("A request failed with a 500.", exc_info=error)
    # The message may quote the client's text, which may be long or not valid Unicode.
    message = message[:1000].encode(errors="replace").decode()
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {
        "error": {"message": message, "type": kind, "param": None, "code": _CODES.get(type(error))}
    }


def error_response(error: Exception, *, is_checking: bool) -> JSONResponse:
    status, body = describe(error, is_checking=is_checking)
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse(body, status, {"Retry-After": "1"} if status == 429 else headers)


def error_events(error: Exception) -> bytes:
    """For when the status has gone out already."""
    return event(describe(error)[1]) + DONE
