import asyncio
import gc
import logging
from types import SimpleNamespace

import pytest
import uvicorn.server
from hypothesis import settings

from proxy.caching.read_ahead import ReadAhead
from proxy.core.tasks import wait_at_most
from proxy.scheduling import ranking
from tests.support.box import box, holder, real_box  # noqa: F401
from tests.support.lab import Lab

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=60)
settings.register_profile("long", deadline=None, database=None, max_examples=600)
settings.load_profile("quick")


def pytest_addoption(parser):
    choices = ("replay", "real", "record")
    parser.addoption("--thinker", choices=choices, default="replay", help="for tests/thinker")


def pytest_collection_finish():
    """The SDKs' types are most of the heap, and every full collection would walk them."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def state_away_from_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def reading_ahead_only_where_marked(request, monkeypatch):
    """It begins after a pause, so the requests that a server has seen would depend on timing."""
    if not request.node.get_closest_marker("reads_ahead"):
        monkeypatch.setattr(ReadAhead, "add", lambda self, job: None)


@pytest.fixture
def test_is_over(monkeypatch):
    """uvicorn naps for 0.1 s twice on its way out, which is longer than most tests take."""
    is_over = asyncio.Event()

    def nap(seconds):
        return asyncio.sleep(0.002) if is_over.is_set() else wait_at_most(seconds, is_over.wait())

    monkeypatch.setattr(
        uvicorn.server, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": nap})
    )
    return is_over


@pytest.fixture
def equal_speeds(monkeypatch):
    """For the rules that decide between equals, which a pause of this machine would overrule."""
    monkeypatch.setattr(ranking, "_TIE_SECONDS", 600)


@pytest.fixture
async def lab(tmp_path, caplog, test_is_over):
    """Simulated servers and a real proxy. No test may leak a slot or log a traceback."""
    caplog.set_level(logging.INFO, "turnout")
    async with Lab(tmp_path) as lab:
        yield lab
        await lab.assert_nothing_leaked()
        test_is_over.set()
    crashes = [r for r in caplog.get_records("call") if r.exc_info]
    assert not crashes, [logging.Formatter().format(record) for record in crashes]
