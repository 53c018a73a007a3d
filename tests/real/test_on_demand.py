import asyncio
import contextlib
import os
from pathlib import Path

import pytest

from proxy.gpus.amdgpu import AmdReader
from tests.support.cards import GIB, Sysfs
from tests.support.client import assistant, user
from tests.support.engines import llama_command
from tests.support.waiting import until


def running_servers(folder):
    """Ours are told from any others by the log file in their command line."""
    pids = set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            program, *arguments = path.read_text().split("\0")
            if program.endswith("llama-server") and str(folder / "llama.log") in arguments:
                pids.add(int(path.parent.name))
    return pids


async def act_as_the_driver(sysfs, folder):
    """The servers run on the CPU, so show each as holding 15 GiB of the simulated card."""
    shown = set()
    while True:
        running = running_servers(folder)
        for pid in running ^ shown:
            sysfs.hold("card1", pid, 15 * GIB if pid in running else -15 * GIB)
        shown = running
        assert len(running) <= 1, "the card would be out of memory"
        await asyncio.sleep(0.02)


async def test_it_is_started_on_demand_swapped_and_stopped_when_idle(lab, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")

    def backend(window, **settings):
        command = llama_command(
            "{port}", "-c", window, "-np", 1, "--log-file", lab.folder / "llama.log"
        )
        return {
            "command": list(map(str, command)),
            "place_on": "04:00.0",
            "vram": "15GiB",
            **settings,
        }

    backends = {"one": backend(512), "two": backend(1024, idle_stop="2s")}
    backends["broken"] = {"command": [*backends["one"]["command"][:-2], "-m", "missing.gguf"]}
    proxy = await lab.proxy(backends=backends, gpu_readers=lambda: [AmdReader()])
    async with asyncio.TaskGroup() as tasks:
        driver = tasks.create_task(act_as_the_driver(sysfs, lab.folder))
        assert not running_servers(lab.folder)
        for name, window in (("one", 512), ("two", 1024)):
            reply = await proxy.chat(
                "What is the capital of France?", model=name, max_tokens=20, temperature=0
            )
            assert (reply.backend, "Paris" in reply.content) == (name, True)
            assert (await proxy.models())[name]["context_length"] == window
        assert await proxy.metric("backend_evictions_total", backend="one") == 1
        await proxy.until_metric("backend_stops_total", 1, backend="two", reason="idle")
        await until(lambda: not running_servers(lab.folder))
        driver.cancel()
    assert "missing.gguf" in (await proxy.chat(model="broken")).error["message"]


@pytest.mark.parametrize("damage", [False, True], ids=["whole", "damaged"])
async def test_a_conversation_comes_back_from_a_swap_with_its_cache(lab, monkeypatch, damage):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    flags = ("-c", 4096, "--slot-save-path", "{cache}", "--log-file", lab.folder / "llama.log")
    command = list(map(str, llama_command("{port}", *flags)))
    backend = {"command": command, "place_on": "04:00.0", "vram": "15GiB"}
    proxy = await lab.proxy(
        backends={"one": backend, "two": backend},
        model_defaults={"reasoning": "off"},
        state="state",
        gpu_readers=lambda: [AmdReader()],
    )
    async with asyncio.TaskGroup() as tasks:
        driver = tasks.create_task(act_as_the_driver(sysfs, lab.folder))
        history = [user("The river runs by the old stone bridge. " * 80)]
        first = await proxy.chat(history, model="one", max_tokens=4)
        assert (await proxy.chat(model="two", max_tokens=4)).backend == "two"
        (file,) = lab.folder.glob("state/caches/*/*")
        if damage:
            os.truncate(file, file.stat().st_size // 2)
        history += [assistant(first.content), user("Where does it run?")]
        usage = (await proxy.chat(history, model="one", max_tokens=4)).usage
        driver.cancel()
    share = usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]
    print(usage)
    assert share == 0 if damage else share > 0.9
