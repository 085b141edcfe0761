"""Servers on loopback: the real one, and a scripted one for faults."""

import json
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from sglang_repro.protocol import GenerateRequest, SamplingParams
from sglang_repro.runtime.serving.server import ServerOptions, make_server

DEFAULTS = {"api_key": None, "served_model": None, "max_body_bytes": 2**20, "max_queue": 1024}


@contextmanager
def serving(engine, **options):
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen(256)
        host, port = listener.getsockname()
        server = make_server(engine, ServerOptions(host, port, **DEFAULTS | options))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://{host}:{port}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def paused(engine):
    """Holds the engine's thread between two tokens."""
    reached, resume = threading.Event(), threading.Event()
    request = GenerateRequest("a", SamplingParams(2, ignore_eos=True))
    engine.submit_generate(request, lambda _: reached.set() or resume.wait(60))
    del engine
    reached.wait(60)
    try:
        yield
    finally:
        resume.set()


@contextmanager
def posted(url, path, body, missing_bytes=0):
    """A client that sends a request and reads nothing. It hangs up on leaving."""
    address, content = urlsplit(str(url)), json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content) + missing_bytes}\r\n\r\n"
    with socket.socket() as connection:
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((address.hostname, address.port))
        connection.sendall((head + content).encode())
        yield connection


@contextmanager
def server_process(command, **options):
    """A serve command on a free port: its process and its address. It ends by SIGTERM."""
    with subprocess.Popen([*command, "port=0"], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            announcement = process.stdout.readline()
            assert announcement, "the server did not start"
            yield process, announcement.split()[-1]
        finally:
            process.terminate()


@contextmanager
def scripted_server(respond):
    """`respond(path, body)` returns the status, the content (text, or else sent as JSON) and any headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content, *headers = respond(self.path, json.loads(raw or "null"))
            self.send_response(status)
            self.send_header("Content-Type", "text/plain" if isinstance(content, str) else "application/json")
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # Clients hang up on purpose.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def wait_until(condition, patience_s=60):
    deadline = time.monotonic() + patience_s
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


def events(response):
    lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert lines[-1] == "[DONE]"
    return [json.loads(line) for line in lines[:-1]]
