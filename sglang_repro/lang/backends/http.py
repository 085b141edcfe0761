"""JSON and server-sent events over HTTP, with time-outs and retries.

On aiohttp, since the `openai` client and httpx cost milliseconds a call, which a measurement would charge
to the server.
"""

import asyncio
import base64
import errno
import json
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit
from weakref import WeakSet

import aiohttp

from sglang_repro.lang.backends.streams import EventParser, parse_reply
from sglang_repro.protocol import BackendError, ContextLengthExceeded, require_integer
from sglang_repro.protocol.urls import without_credentials

BAD_INPUT = (400, 413, 422)
# OpenAI and our server give a code, and llama.cpp a type. The others say it only in words.
TOO_LONG = re.compile(r"context.(length|size)|prompt is too long")
WORTH_RETRYING = (408, 429, 500, 502, 503, 504, 529)  # The last is Anthropic's "overloaded".
NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
CONNECT_TIMEOUT_S = 5
LONGEST_WAIT_S = 60
# For a body to end after its last event, so that its connection can be used again.
LAST_BYTES_S = 0.01


_was_idle = ContextVar("was_idle", default=False)


class _Connector(aiohttp.TCPConnector):
    """Tells each call whether its connection has been used before. aiohttp's tracing would cost more."""

    def __init__(self) -> None:
        super().__init__(limit=0)  # A queue here would pass for the server's.
        self._used: WeakSet[object] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
        _was_idle.set(False)
        connection = await super().connect(*arguments, **options)
        _was_idle.set(connection.protocol in self._used)
        self._used.add(connection.protocol)
        return connection


class Http:
    """For one event loop. A call may go `timeout` seconds without getting further, whatever else is sent."""

    waits_for_own_calls = False
    """Whether a 429 is retried for as long as other calls of ours are at the server, and fill its queue."""

    def __init__(self, base_url: str, headers: Mapping[str, str], timeout: float, max_retries: int) -> None:
        require_url("base_url", base_url)
        require_integer("max_retries", max_retries, 0)
        self._url, self._query, login = _take_apart(str(base_url))
        self._url = self._url.rstrip("/")
        self.base_url = without_credentials(str(base_url)).rstrip("/")
        """As error messages show it."""
        self._timeout, self._max_retries = timeout, max_retries
        self._headers = {"Content-Type": "application/json", **headers, **login}
        self._proxy = _proxy(self._url)
        self._session: aiohttp.ClientSession | None = None
        self._at_server: set[asyncio.Timeout] = set()
        self.retries, self.retries_s = 0, 0.0

    async def text(self, path: str, body: object = None) -> str:
        """A POST if there is a body."""
        async with self._open(path, body) as (response, _):
            return await response.text(errors="replace")

    async def json(self, path: str, body: object = None) -> dict[str, Any]:
        return parse_reply(await self.text(path, body))

    def url(self, path: str) -> str:
        return self._url + path + self._query

    async def once(self, method: str, url: str, patience_s: float) -> str:
        """A request that is neither retried nor counted, such as a flush. No other host gets the key."""
        (bare, query, login), shown = _take_apart(url), without_credentials(url)
        is_own = urlsplit(bare)[:2] == urlsplit(self._url)[:2]
        headers, timeout = (self._headers if is_own else {}) | login, aiohttp.ClientTimeout(patience_s)
        try:
            async with aiohttp.request(
                method, bare + query, headers=headers, timeout=timeout, proxy=_proxy(bare)
            ) as got:
                text = await got.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _no_answer(shown, error) from None
        if not got.ok:
            raise _answered(BackendError(refusal(got.status, text, shown)), got.status)
        return text

    async def stream(
        self, path: str, body: object, on_event: Callable[[dict[str, Any], float], bool]
    ) -> None:
        """`on_event` gets each event and when it was read, and says whether the call has got further."""
        parser = EventParser()
        async with self._open(path, body) as (response, deadline):
            while not parser.is_done:
                received, at = await response.content.readany(), time.perf_counter()
                if sum(on_event(event, at) for event in parser.feed(received)) and not parser.is_done:
                    deadline.reschedule(self._deadline())
            if not response.content.is_eof():
                with suppress(TimeoutError, aiohttp.ClientError):
                    await asyncio.wait_for(response.content.wait_eof(), LAST_BYTES_S)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _deadline(self) -> float | None:
        return asyncio.get_running_loop().time() + self._timeout if self._timeout else None

    @asynccontextmanager
    async def _open(
        self, path: str, body: object
    ) -> AsyncIterator[tuple[aiohttp.ClientResponse, asyncio.Timeout]]:
        try:
            async with (
                asyncio.timeout(None) as deadline,
                await self._accepted(path, body, deadline) as response,
            ):
                yield response, deadline
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = f"no progress for {self._timeout:g} s (timeout)" if deadline.expired() else ""
            raise _no_answer(self.base_url, error, cause) from None
        finally:
            self._at_server.discard(deadline)

    async def _accepted(self, path: str, body: object, deadline: asyncio.Timeout) -> aiohttp.ClientResponse:
        self._session = self._session or aiohttp.ClientSession(
            connector=_Connector(),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S),
        )
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        url, attempt = self.url(path), 0
        while True:
            asked, is_in_line, started_at = None, False, time.perf_counter()
            deadline.reschedule(self._deadline())
            self._at_server.add(deadline)
            try:
                response = await self._session.request(method, url, data=content, proxy=self._proxy)
            except aiohttp.ClientConnectionError as error:
                if isinstance(error, OSError) and error.errno == errno.EMFILE:
                    raise BackendError(
                        "the client has too many open files: raise `ulimit -n`, or lower the concurrency"
                    ) from error
                # The server may be at work on what was sent, unless it had just closed an idle connection.
                if attempt == self._max_retries or not (isinstance(error, NEVER_SENT) or _was_idle.get()):
                    raise
            else:
                if response.ok:
                    return response
                async with response:
                    reason = refusal(
                        response.status, await response.text(errors="replace"), self.base_url + path
                    )
                is_in_line = self.waits_for_own_calls and response.status == 429 and len(self._at_server) > 1
                if response.status not in WORTH_RETRYING or (attempt == self._max_retries and not is_in_line):
                    raise _answered(_error_type(response.status, reason)(reason), response.status)
                asked = _seconds(response.headers.get("Retry-After", ""))
            wait_s = min(0.25 * 2**attempt if asked is None else asked, LONGEST_WAIT_S)
            self.retries += 1
            self.retries_s += time.perf_counter() - started_at + wait_s
            deadline.reschedule(None)
            self._at_server.discard(deadline)
            await asyncio.sleep(wait_s)
            attempt += not is_in_line


def status_of(error: Exception) -> int | None:
    """None unless the error is a server's answer."""
    return getattr(error, "http_status", None)


def _answered(error: Exception, status: int) -> Exception:
    vars(error)["http_status"] = status
    return error


def _error_type(status: int, reason: str) -> type[Exception]:
    if status not in BAD_INPUT:
        return BackendError
    return ContextLengthExceeded if TOO_LONG.search(reason) else ValueError


def require_url(name: str, url: str) -> None:
    with suppress(ValueError):  # Its message may quote a part of the password.
        address = urlsplit(str(url))
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return
    raise ValueError(
        f"{name} must start with http:// or https:// and a host, with any password percent-encoded, "
        f"not {without_credentials(str(url))!r}"
    )


def _take_apart(url: str) -> tuple[str, str, dict[str, str]]:
    """The URL up to its query, the query, and its user and password as a header."""
    address = urlsplit(url)
    login, _, host = address.netloc.rpartition("@")
    secret = base64.b64encode(unquote_to_bytes(f"{address.username}:{address.password or ''}")).decode()
    header = {"Authorization": f"Basic {secret}"} if login else {}
    return f"{address.scheme}://{host}{address.path}", address.query and f"?{address.query}", header


def _no_answer(url: str, error: Exception, cause: str = "") -> BackendError:
    """aiohttp's errors quote whole URLs, so they are not chained."""
    cause = cause or re.sub(r"\w+://\S+", lambda quoted: without_credentials(quoted[0]), str(error))
    return BackendError(f"no answer from {url}: {type(error).__name__}: {cause}")


def _proxy(url: str) -> str | None:
    host = (address := urlsplit(url)).hostname or ""
    is_direct = host in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(host)
    return None if is_direct else urllib.request.getproxies().get(address.scheme)


def bearer(api_key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def refusal(status: int, body: str, url: str) -> str:
    return f"{url} answered HTTP {status}: {body.strip()[:1000]}"


def _seconds(retry_after: str) -> float | None:
    """It is a number of seconds, or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
