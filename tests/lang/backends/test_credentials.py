"""A password or a key in a URL reaches the server, and nothing that is shown or stored."""

import pytest

from sglang_repro.protocol.urls import without_credentials


@pytest.mark.parametrize(
    ("url", "shown"),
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
def test_a_url_is_shown_without_credentials(url, shown):
    assert without_credentials(url) == shown == without_credentials(shown)
