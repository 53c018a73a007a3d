"""The suite runs against the simulator, or with ENGINES="vllm ollama" against those real ones."""

import asyncio
import contextlib
import os

import pytest

from tests.conformance import table
from tests.conformance.stand_in import stand_in
from tests.conformance.subjects import SUBJECTS
from tests.support.isolation import bring_loopback_up

REAL = os.environ.get("ENGINES", "").split()


@pytest.fixture(scope="module", params=REAL or SUBJECTS)
def name(request):
    return request.param


@pytest.fixture
def subject(name):
    return SUBJECTS[name]


@pytest.fixture(scope="module")
def real(name, tmp_path_factory):
    """One runs at a time, for all the tests."""
    if not REAL:
        yield None
        return
    bring_loopback_up()
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    start = SUBJECTS[name].start(tmp_path_factory.mktemp(name))
    with contextlib.closing(loop):
        yield loop.run_until_complete(stack.enter_async_context(start))
        loop.run_until_complete(stack.aclose())


@pytest.fixture
async def engine(lab, subject, real):
    server = real or await stand_in(lab, subject)
    yield server
    assert real or not server.misuses


@pytest.fixture
async def direct(lab, engine):
    client = await lab.client(engine.url)
    client.http.headers["content-type"] = "application/json"
    return client


@pytest.fixture
async def proxy(lab, engine):
    """Some tell their window only once they have been used, and one never does."""
    model = {"defaults": {"temperature": 0, "max_tokens": 40}, "context": {"image_tokens": 10}}
    proxy = await lab.proxy(engine, model=model | {"reasoning": {"history": "keep"}}, poll="200ms")
    assert (await proxy.chat(max_tokens=1)).status == 200
    await proxy.fleet.probe_afresh(proxy.backend())
    return proxy


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    is_a_row = item.path.name == "test_features.py"
    if REAL and is_a_row and (call.when == "call" or not report.passed):
        table.note(item.callspec.params["name"], item.function.__doc__, report)
    return report


def pytest_sessionfinish():
    table.publish()
