"""JSON and server-sent events over HTTP, with time-outs and retries.

On aiohttp, since the `openai` client and httpx cost milliseconds a call, which a measurement would charge
to the server.
"""

import asyncio
import json
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from sglang_repro.protocol import BackendError, require_integer

BAD_INPUT = (400, 413, 422)
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
CONNECTIONS = 1024
CONNECT_TIMEOUT_S = 5
LONGEST_WAIT_S = 60
LONGEST_EVENT = 2**26


class Http:
    """For one event loop. The server may be silent for `timeout` seconds."""

    def __init__(self, base_url: str, headers: Mapping[str, str], timeout: float, max_retries: int) -> None:
        address = urlsplit(base_url := str(base_url).rstrip("/"))
        if address.scheme not in ("http", "https") or not address.hostname:
            raise ValueError(f"base_url must start with http:// or https://, not {base_url!r}")
        require_integer("max_retries", max_retries, 0)
        self._base_url, self._max_retries = base_url, max_retries
        self._headers = {"Content-Type": "application/json", **headers}
        self._timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=timeout)
        is_direct = address.hostname in ("127.0.0.1", "localhost", "::1") or urllib.request.proxy_bypass(
            address.hostname
        )
        self._proxy = None if is_direct else urllib.request.getproxies().get(address.scheme)
        self._session: aiohttp.ClientSession | None = None

    async def text(self, path: str, body: object = None) -> str:
        """A POST if there is a body."""
        async with self._open(path, body) as response:
            return await response.text(errors="replace")

    async def json(self, path: str, body: object = None) -> dict[str, Any]:
        return self._parsed(await self.text(path, body))

    async def events(self, path: str, body: object) -> AsyncIterator[dict[str, Any]]:
        async with self._open(path, body) as response:
            async for line in response.content:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield self._parsed(data.decode(errors="replace"))

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _parsed(self, text: str) -> dict[str, Any]:
        with suppress(ValueError):
            if isinstance(reply := json.loads(text), dict):
                if reply.get("error"):
                    raise BackendError(f"{self._base_url} failed: {str(reply['error'])[:1000]}")
                return reply
        raise BackendError(f"the reply of {self._base_url} is not a JSON object: {text[:200]!r}")

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with await self._accepted(self._base_url + path, body) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise BackendError(f"no answer from {self._base_url}: {type(error).__name__}: {error}") from error

    async def _accepted(self, url: str, body: object) -> aiohttp.ClientResponse:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=CONNECTIONS),
            headers=self._headers,
            timeout=self._timeout,
            read_bufsize=LONGEST_EVENT,
        )
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        attempt = 0
        while True:
            asked = None
            try:
                response = await self._session.request(method, url, data=content, proxy=self._proxy)
            except aiohttp.ClientConnectionError:
                if attempt == self._max_retries:
                    raise
            else:
                if response.ok:
                    return response
                async with response:
                    reason = refusal(response.status, await response.text(errors="replace"), url)
                if response.status not in WORTH_RETRYING or attempt == self._max_retries:
                    raise (ValueError if response.status in BAD_INPUT else BackendError)(reason)
                asked = _seconds(response.headers.get("Retry-After", ""))
            await asyncio.sleep(min(0.25 * 2**attempt if asked is None else asked, LONGEST_WAIT_S))
            attempt += 1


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
