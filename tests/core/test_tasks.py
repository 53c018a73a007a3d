import asyncio
import re

import pytest

from proxy.core import tasks
from tests.support.engines import ROOT
from tests.support.waiting import until


async def test_supervised_work_is_logged_and_started_again_after_a_fault(monkeypatch, caplog):
    monkeypatch.setattr(tasks, "_PAUSE_AFTER_A_FAULT", 0)
    faults = [KeyError("first"), OSError("second")]

    async def work():
        if faults:
            raise faults.pop()

    await tasks.supervise("counting sheep", work)
    assert caplog.text.count("counting sheep failed, and starts again") == 2


async def test_work_that_is_done_once_is_logged_when_it_fails(caplog):
    async def work():
        raise KeyError("unforeseen")

    tasks.spawn("an errand", work())
    await until(lambda: "an errand failed" in caplog.text and "unforeseen" in caplog.text)


async def test_a_cancellation_that_comes_together_with_the_result_is_not_lost():
    """Losing it kept the host's rounds going, and with them the proxy, after it was stopped."""
    event = asyncio.Event()
    waiting = asyncio.create_task(tasks.wait_at_most(60, event.wait()))
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    event.set()
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting


def test_no_task_is_started_in_any_other_way():
    sources = [path for path in (ROOT / "proxy").rglob("*.py") if "simulator" not in path.parts]
    unsafe = re.compile(r"create_task\(|ensure_future\(|asyncio\.wait_for\(")
    # The server's own task is awaited by the block that starts it.
    assert {path.name for path in sources if unsafe.search(path.read_text())} == {
        "tasks.py",
        "server.py",
    }
