"""A password or a key in a URL reaches the server, and nothing that is shown or stored."""

import base64
import json
import threading
import traceback
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import sglang_repro as sgl
from sglang_repro.lang.backends.openai_server import MeasuredServer
from sglang_repro.protocol.urls import without_credentials
from tests.lang.backends.scripted_api import chunk


@pytest.mark.parametrize(
    ("url", "bare"),
    [
        ("http://127.0.0.1:8000/v1", "http://127.0.0.1:8000/v1"),
        ("http://bob:secret@127.0.0.1:8000/v1", "http://127.0.0.1:8000/v1"),
        ("HTTPS://secret@[::1]:8000", "HTTPS://[::1]:8000"),
        ("http://bob:s/ec?r#e@t@host/v1?key=secret", "http://host/v1"),
        ("bob:secret@host:8000/v1", "host:8000/v1"),
        ("http://host/v1?user=bob@example.com&code=secret", "http://host/v1"),
        ("http://bob:secret@[::1/v1#secret", "http://[::1/v1"),
        ("", ""),
    ],
)
def test_a_url_is_shown_without_credentials(url, bare):
    assert without_credentials(url) == bare == without_credentials(bare)


LOGIN = "Basic " + base64.b64encode("bob:sécret@1".encode()).decode()


def with_secrets(url):
    return url.replace("//", "//bob:s%C3%A9cret%401@") + "?code=secret"


def shown(call):
    with pytest.raises((sgl.BackendError, ValueError)) as caught:
        call()
    return "".join(traceback.format_exception(caught.value.with_traceback(None)))


@contextmanager
def noting_server(status, *headers):
    """Yields its address, and the path and `Authorization` of each request."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            seen.append((self.path, self.headers["Authorization"]))
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(chunk("ok", "stop")).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def test_credentials_in_a_url_authenticate_even_beside_a_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another server")
    with noting_server(200) as (url, seen), noting_server(200) as (other, flushes):
        with MeasuredServer("m", base_url=with_secrets(f"{url}/v1/"), flush_url=with_secrets(other)) as api:
            assert api.submit_generate(sgl.GenerateRequest("a")).result().text == "ok"
            api.flush_cache()
            assert "cret" not in f"{api!r} {api.info()}"
        with sgl.OpenAI("m", base_url=with_secrets(url), flush_url=other) as api:
            api.flush_cache()
    assert seen == [("/v1/models?code=secret", LOGIN), ("/v1/completions?code=secret", LOGIN)]
    assert flushes == [("/?code=secret", LOGIN), ("/", None)]


@pytest.mark.parametrize("reply", [(200,), (400,), (401,), (307, ("Location", "?code=secret")), None])
def test_no_error_has_them(reply, closed_port):
    with noting_server(*reply or (200,)) as (url, _):
        url = with_secrets(url if reply else closed_port)
        errors = [shown(lambda: sgl.RuntimeEndpoint(url, max_retries=0))]
        with sgl.OpenAI("m", base_url=url, flush_url=url, max_retries=0) as api:
            if reply != (200,):
                errors += [
                    shown(api.submit_generate(sgl.GenerateRequest("a")).result),
                    shown(api.flush_cache),
                ]
    assert all("127.0.0.1" in error and "cret" not in error for error in errors), errors


@pytest.mark.parametrize(
    "login", ["bob:secret@", "http://bob:secret/1@", "http://bob:[secret]@", "ftp://secret@"]
)
@pytest.mark.parametrize("setting", ["base_url", "flush_url"])
def test_nor_has_the_refusal_of_a_malformed_url(login, setting, closed_port):
    settings = {"base_url": closed_port, setting: login + closed_port.removeprefix("http://")}
    error = shown(lambda: sgl.OpenAI("m", **settings))
    assert (f"{setting} must" in error, "secret" in error) == (True, False)
