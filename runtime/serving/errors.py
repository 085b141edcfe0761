"""Every failure in OpenAI's shape, on every route."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, ValueError):
        status, message = 400, str(error)
    else:
        status, message = 500, f"{type(error).__name__}: {error}"
    # The message may quote the client's text, which may be long or not valid Unicode.
    message = message[:1000].encode(errors="replace").decode()
    kind = _TYPES.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else None)
