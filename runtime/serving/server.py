"""Puts the routes behind the gate, and serves them on a socket."""

import asyncio
import gc
import ipaddress
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from sglang_repro.protocol import require_integer
from sglang_repro.runtime.engine import Engine
from sglang_repro.runtime.serving.connection import Connection
from sglang_repro.runtime.serving.gate import Gate
from sglang_repro.runtime.serving.native_routes import native_routes
from sglang_repro.runtime.serving.openai_routes import openai_routes
from sglang_repro.runtime.serving.service import Service

GRACE_S: float = 5
# A step gives up the GIL many times, and beside a busy thread would wait Python's usual 5 ms each time.
SWITCH_INTERVAL_S = 1e-3
# Longer than clients keep an idle connection, so that none sends on one that is just being closed.
KEEP_ALIVE_S = 75


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    api_key: str | None = field(repr=False)
    served_model: str | None
    max_body_bytes: int
    max_queue: int

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535:
            raise ValueError(f"port must be from 0 to 65535, not {self.port}")
        if self.api_key == "":
            raise ValueError("api_key is empty; leave it out to serve without a key")
        require_integer("max_body_bytes", self.max_body_bytes, 1)
        require_integer("max_queue", self.max_queue, 1)


def build_app(engine: Engine, options: ServerOptions) -> Gate:
    service = Service(engine, options.served_model or engine.info().model["path"], options.max_queue)
    # FastAPI's documentation pages load scripts from other hosts.
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _to_gate, Exception: _to_gate})
    app.include_router(native_routes(service))
    app.include_router(openai_routes(service))
    return Gate(app, options.api_key, options.max_body_bytes)


async def _to_gate(request: Request, error: Exception) -> Response:
    if "route" in request.scope:
        raise error
    advice = "" if "/v1/" in request.url.path else "; for OpenAI's API, end the base URL with /v1"
    raise HTTPException(404, f"there is no route {request.url.path}{advice}")


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the grace get an error, where uvicorn would cut them off with a traceback."""
        gate = self.config.app
        assert isinstance(gate, Gate)
        ending = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([ending], timeout=GRACE_S)
        gate.closing.set()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)
        await asyncio.wait([ending], timeout=0.5)
        for unread in list(self.server_state.connections):
            unread.transport.abort()
        await ending


def make_server(engine: Engine, options: ServerOptions) -> uvicorn.Server:
    config = uvicorn.Config(
        build_app(engine, options),
        http=Connection,
        log_level="warning",
        lifespan="off",
        timeout_keep_alive=KEEP_ALIVE_S,
    )
    return _Server(config)


def serve(make_engine: Callable[[], Engine], options: ServerOptions) -> None:
    """Takes the port first, so that a busy one is reported before the model loads."""
    ipv6 = ":" in options.host
    with socket.socket(socket.AF_INET6 if ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind((options.host, options.port))
        except OSError as error:
            raise ValueError(f"cannot listen on {options.host}:{options.port}: {error.strerror}") from error
        address, port = listener.getsockname()[:2]
        with make_engine() as engine:
            warnings = list(engine.info().warnings)
            if not ipaddress.ip_address(address).is_loopback and options.api_key is None:
                warnings.append(f"Anyone who can reach {address} can use this server: set api_key.")
            for warning in warnings:
                print(f"warning: {warning}", file=sys.stderr)
            sys.setswitchinterval(SWITCH_INTERVAL_S)
            gc.freeze()  # A full collection of all that torch imports would stop the engine for 0.2 s.
            listener.listen()
            print(f"Serving on http://{f'[{address}]' if ipv6 else address}:{port}", flush=True)
            make_server(engine, options).run([listener])
