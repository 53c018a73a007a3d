"""Limits and history hold across runs that overlap, are killed, or have moved their config."""

import asyncio
import calendar
import json
import shutil
import time
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from proxy.simulator.model import Script
from proxy.state.folder import digest
from tests.support.client import bearer, user, words
from tests.support.gguf_files import write_model
from tests.support.isolation import on_loopback_only
from tests.support.processes import serving
from tests.support.waiting import until
from tests.usage.test_recorder import select

RELEASE = Path(__file__).parent.parent / "data" / "release-0.2"
LIMITED = {"anonymous": {"limits": {"requests": "4/day"}}}


async def statuses(client, count, **options):
    return [(await client.chat(**options)).status for _ in range(count)]


async def test_two_runs_on_one_folder_share_a_limit_and_know_each_others_requests(lab):
    server = await lab.server()
    one, other = [await lab.proxy(server, clients=LIMITED, state="state") for _ in range(2)]
    assert await statuses(one, 3, headers={"x-request-id": "early"}) == [200] * 3
    await other.until_metric("client_limit_used", 3)
    assert await statuses(other, 2) == [200, 429]
    await one.until_metric("client_limit_used", 4)
    assert await statuses(one, 1) == [429]
    assert (await other.http.get("/admin/requests/early")).is_success


@pytest.mark.parametrize("way", ["moved", "copied", "from flags", "another set-up"])
async def test_a_set_up_keeps_its_history_wherever_its_file_is(lab, way):
    server, home = await lab.server(), {"XDG_STATE_HOME": str(lab.folder / "home")}
    first, second = lab.folder / "routes.yaml", lab.folder / "team.yaml"
    (lab.folder / "models").mkdir()
    text = json.dumps({"backends": {"a": server.url}, "folders": "models", "clients": LIMITED})
    flags = ("--backend", server.url, "--folder", "models") if way == "from flags" else ()
    if not flags:
        first.write_text(text)
    async with serving(lab.folder, *flags, env=home) as (program, url):
        assert await statuses(await lab.client(url), 3) == [200] * 3
        program.process.terminate()
        await program.exit_status()
    is_another = way == "another set-up"
    second.write_text(
        text.replace("anonymous", "ann").replace('"limits', '"api_key": "k", "limits')
        if is_another
        else text
    )
    if way == "moved":
        first.unlink()
    async with serving(lab.folder, "-c", second, env=home) as (program, url):
        client = await lab.client(url)
        client.http.headers.update(bearer("k"))
        assert await statuses(client, 2) == [200, 200 if is_another else 429]
        assert ("usage and limits begin at zero" in program.output) == is_another


async def test_a_request_that_was_running_at_a_kill_is_recorded_and_counted(lab):
    server = await lab.server("sglang", Script(answer=words(50), pause_at=30))
    clients = {"anonymous": {"limits": {"tokens": "100/day"}}}
    config = {"backends": {"a": server.url}, "clients": clients, "state": "state"}
    (lab.folder / "routes.yaml").write_text(json.dumps(config))
    async with serving(lab.folder) as (_, url):
        client = await lab.client(url)
        asking = asyncio.create_task(client.chat(words(100), {"x-request-id": "cut"}, stream=True))
        snapshot = "SELECT 1 FROM running WHERE records ->> '$[0][11]' >= 29"
        await until(lambda: select(lab.folder, snapshot))
    await asyncio.gather(asking, return_exceptions=True)
    for _ in ("settles it", "does not count it again"):
        async with serving(lab.folder) as (_, url):
            client = await lab.client(url)
            (row,) = (await client.usage())["rows"]
            assert (row["requests"], row["failed"], row["completion_tokens"]) == (1, 1, 30)
            assert row["prompt_tokens"] >= 100
            assert "killed while" in (await client.http.get("/admin/requests/cut")).text
            assert (await client.chat()).status == 429


async def test_what_a_whole_reply_has_probably_written_is_saved_while_it_runs(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), config={"state": "state"})
    asking = asyncio.create_task(proxy.chat(max_tokens=5))
    await until(
        lambda: select(lab.folder, "SELECT 1 FROM running WHERE records ->> '$[0][11]' = 5")
    )
    server.gate.set()
    completion = (await asking).usage["completion_tokens"]
    assert (await proxy.usage())["rows"][0]["completion_tokens"] == completion < 5


@on_loopback_only
async def test_a_whole_folder_of_version_0_2_opens(lab, monkeypatch):
    """It is as a `kill -9` left it, with all of its usage still in the write-ahead log."""
    shift = calendar.timegm((2026, 12, 31, 10, 50, 0)) - time.time()
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + shift)
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.folder / "home"))
    monkeypatch.chdir(lab.folder)
    state = lab.folder / f"home/turnout/routes-0-{digest(str(lab.folder / 'routes-0.yaml'))}"
    shutil.copytree(RELEASE / "state", state)
    learned = (state / "learned.json").read_text().replace("/tmp/turnout-0.2", str(lab.folder))
    (state / "learned.json").write_text(learned)
    for name in "ba":  # Without the stored names, the older file would be `X`.
        write_model(lab.folder / f"models/{name}/X.gguf")
    server = await lab.server(port=18080)
    config = YAML().load(RELEASE / "routes.yaml")
    proxy = await lab.proxy(**config, state="auto")

    rows = (await proxy.usage(by="client"))["rows"]
    figures = ("requests", "failed", "prompt_tokens", "cached_tokens", "completion_tokens")
    assert {row["client"]: tuple(map(row.get, figures)) for row in rows} == {
        "ann": (3, 0, 915, 608, 12),
        "bo": (3, 1, 16, 0, 7),
    }
    for name in ("ann-0", "ann-1", "ann-2", "bo-mended", "bo-failed", "bo-started"):
        assert (await proxy.http.get(f"/admin/requests/{name}")).is_success
    assert await statuses(proxy, 2, headers=bearer("key-of-ann")) == [200, 429]
    await proxy.chat(
        [{"role": "developer", "content": "Be brief."}, user("Hi")], bearer("key-of-bo")
    )
    assert server.requests[-1].body["messages"][0]["role"] == "system"
    assert str(lab.folder / "models/a/X.gguf") in proxy.backend("X").settings.command
    await proxy.stop()
    assert [each.name for each in (lab.folder / "home/turnout").glob("*/")] == [state.name]
    assert list(state.glob("caches/*/*.bin")) and not list(state.glob("*.damaged"))
