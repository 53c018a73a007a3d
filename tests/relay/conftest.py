import ssl
from functools import partial

import pytest

from proxy.simulator import server
from proxy.upstream import client
from proxy.web.server import HttpServer
from tests.support.certificates import make_certificate


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["plain", "tls"])
def either_transport(request, lab, monkeypatch, certificate):
    """Simulated servers speak HTTPS in the second run, which must change nothing."""
    if request.param == "plain":
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    trust = ssl.create_default_context(cafile=certificate[0])
    monkeypatch.setattr(client, "_tls_context", lambda: trust)
    monkeypatch.setattr(server, "HttpServer", partial(HttpServer, tls=context))
    lab.tls = context
