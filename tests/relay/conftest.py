import httpx
import pytest

from proxy.relay import transport


@pytest.fixture(params=["plain", "httpx"])
def either_transport(request, monkeypatch):
    """httpx's own connections, which carry HTTPS, must behave as Turnout's plain ones do."""
    if request.param == "httpx":
        url = httpx.URL("http://any")
        monkeypatch.setattr(transport, "PlainConnection", lambda: transport.httpx_connection(url))
