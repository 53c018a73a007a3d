"""SmolLM3-3B on the recent llama-server. `make test` replays what `make record-thinker` saved."""

import asyncio
import contextlib

import pytest

from tests.support.engines import ROOT, THINKER, installed, thinker_server
from tests.support.recorder import Recorder

RECORDING = ROOT / "tests/data/thinker.jsonl.gz"


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "test_live.py" and config.getoption("thinker") != "real":
        return True
    return None


@pytest.fixture(scope="session")
def model_file():
    if (refusal := (ROOT / ".cache" / THINKER).with_suffix(".refused")).exists():
        pytest.skip(refusal.read_text())
    return installed(THINKER)


@pytest.fixture(scope="module")
def engine(request, tmp_path_factory):
    if request.config.getoption("thinker") == "replay":
        yield None
        return
    request.getfixturevalue("model_file")
    loop, stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
    start = thinker_server(tmp_path_factory.mktemp("thinker"), "-np", "1")
    with contextlib.closing(loop):
        yield loop.run_until_complete(stack.enter_async_context(start))
        loop.run_until_complete(stack.aclose())


@pytest.fixture
async def proxy(request, lab, engine):
    is_real = request.config.getoption("thinker") == "real"
    file = lab.folder / "replies.jsonl.gz" if is_real else RECORDING
    recorder = Recorder(file, engine and (await lab.client(engine.url)).http)
    model = {"defaults": {"temperature": 0}}
    proxy = await lab.proxy(await lab.serve(recorder), model=model, poll="200ms")
    proxy.http.timeout, proxy.sent = None, recorder.requests
    proxy.is_live = is_real
    yield proxy
    assert not recorder.missing, "Turnout now sends something else; run `make record-thinker`"
