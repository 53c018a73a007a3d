import httpx
import pytest

from proxy.upstream import pool


@pytest.fixture(params=["plain", "httpx"])
def either_transport(request, monkeypatch):
    """httpx's own connections, which carry HTTPS, must behave as Turnout's plain ones do."""
    if request.param == "httpx":
        url = httpx.URL("http://any")
        monkeypatch.setattr(pool, "PlainConnection", lambda: pool.httpx_connection(url))
