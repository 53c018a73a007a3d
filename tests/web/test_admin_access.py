"""Once there are keys, no door is left open beside them."""

import asyncio
import signal
import stat
import threading

import pytest

from proxy.reload import effective_config
from proxy.simulator.model import Script
from proxy.state import admin_key
from tests.support.client import bearer, user
from tests.support.lab import config_text
from tests.support.processes import WITH_A_DEAD_MOUNT, serving, turnout
from tests.support.waiting import until

TEAM = {"clients": {"ann": "hers", "bo": "his"}}
FROM_AFAR = {"x-forwarded-for": "192.0.2.7"}


async def test_deleting_the_last_client_lets_nobody_in(lab):
    _, proxy = await lab.pair(config={"clients": {"ann": "hers"}})
    await proxy.save(clients={})
    assert [(await proxy.chat(headers=h)).status for h in (None, bearer("hers"))] == [401, 401]
    assert "no client left" in (await proxy.http.get("/admin/status")).json()["warnings"][0]
    await proxy.save(clients={"anonymous": {}})
    assert (await proxy.chat()).status == 200


@pytest.mark.parametrize(
    "config", [TEAM, {"clients": {"ann": "hers", "anonymous": {}}}, {"viewer_key": "viewing"}]
)
async def test_with_any_key_in_the_file_a_local_caller_is_no_operator(lab, config):
    server, proxy = await lab.pair(config=config)
    calls = [("GET", f"/admin/{route}", None) for route in ("status", "usage", "requests")]
    calls += [("POST", "/admin/playground", proxy.body()), ("POST", "/admin/reload", None)]

    async def statuses(headers):
        send = proxy.http.request
        return {(await send(m, p, json=b, headers=headers)).status_code for m, p, b in calls}

    proxy.is_the_operator = False
    assert await statuses({}) == await statuses(bearer("hers")) == {401}
    assert not server.requests
    assert await statuses(bearer(admin_key.saved())) == {200}
    await proxy.save(clients={}, viewer_key=None)
    assert await statuses({}) == {401}


async def test_a_key_in_the_file_takes_the_place_of_the_one_that_was_made(lab):
    _, proxy = await lab.pair(config=TEAM | {"admin_key": "boss"})
    keys = (admin_key.saved(), "boss")
    replies = [await proxy.http.get("/admin/status", headers=bearer(key)) for key in keys]
    assert [reply.status_code for reply in replies] == [401, 200]


@pytest.mark.parametrize(
    ("config", "local", "remote"),
    [
        ({}, 200, 200),
        (TEAM, 200, 401),
        (TEAM | {"public_metrics": True}, 200, 200),
        (TEAM | {"public_metrics": False}, 401, 401),
    ],
)
async def test_who_reads_the_metrics_without_a_key(lab, config, local, remote):
    _, proxy = await lab.pair(config=config and config | {"viewer_key": "viewing"})
    replies = [await proxy.http.get("/metrics", headers=each) for each in ({}, FROM_AFAR)]
    assert [reply.status_code for reply in replies] == [local, remote]
    assert (await proxy.http.get("/metrics", headers=FROM_AFAR | bearer("viewing"))).is_success


@pytest.mark.parametrize("under_systemd", [False, True])
async def test_the_commands_find_the_key_and_the_link_carries_it(lab, under_systemd):
    server, home = await lab.server(), {"XDG_STATE_HOME": str(lab.folder / "home")}
    (lab.folder / "routes.yaml").write_text(f"backends: {{a: '{server.url}'}}\nclients: {{a: b}}")
    journal = {"JOURNAL_STREAM": "8:1"} if under_systemd else {}
    async with serving(lab.folder, env=home | journal) as (program, url):
        await program.says("admin key")
        file = lab.folder / "home/turnout/admin.key"
        link = f"{url}/ui#key={file.read_text().strip()}"
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        assert program.output.count(file.read_text().strip()) == (0 if under_systemd else 1)
        own = await asyncio.to_thread(turnout, "status", "--url", url, cwd="/", env=home)
        assert link in own.stdout
        anothers = await asyncio.to_thread(turnout, "status", "--url", url, cwd="/")
        assert (anothers.returncode, "admin key" in anothers.stderr) == (1, True)


@pytest.mark.parametrize(
    ("clients", "status"),
    [
        ({"bo": "his"}, 401),
        ({"bo": "his", "anonymous": {}}, 401),
        ({"bo": "his", "ann": {"api_key": "hers", "models": "other"}}, 403),
    ],
)
async def test_what_waits_is_refused_once_its_key_no_longer_allows_it(lab, clients, status):
    config = TEAM | {"models": {"sim": "a", "other": "a"}}
    server, proxy = await lab.pair(script=Script(pause_at=0), slots=1, config=config)
    running = asyncio.create_task(proxy.chat(headers=bearer("hers")))
    await until(lambda: server.active)
    asked = {"model": "sim", "messages": [user("Hi")], "max_tokens": 9}
    hers = [proxy.post(path, asked, bearer("hers")) for path in ("/v1/messages", "/api/chat")]
    waiting, his = asyncio.gather(*hers), asyncio.create_task(proxy.chat(headers=bearer("his")))
    await proxy.until_queued(3)
    await proxy.save(clients=clients)
    assert [reply.status for reply in await waiting] == [status, status]
    server.gate.set()
    assert ((await running).status, (await his).status, len(server.requests)) == (200, 200, 2)


async def test_a_dead_mount_holds_up_no_revocation_and_no_exit(lab):
    server, path = await lab.server(), lab.folder / "routes.yaml"
    (models := lab.folder / "models").mkdir()
    path.write_text(
        f"poll: 50ms\nbackends: {{a: '{server.url}'}}\nfolders: models\n"
        "clients:\n  ann: hers\n  bo: his\n"
    )
    async with serving(lab.folder, command=WITH_A_DEAD_MOUNT) as (program, url):
        client = await lab.client(url)
        (models / "dead").touch()
        await program.says("a call has hung")
        done = await asyncio.to_thread(
            turnout, "key", "revoke", "ann", "--url", url, cwd=lab.folder
        )
        assert done.returncode == 0, done.stderr
        replies = [await client.chat(headers=bearer(key)) for key in ("hers", "his")]
        assert [reply.status for reply in replies] == [401, 200]
        assert (await client.http.post("/admin/backends/a/disable")).is_success
        assert (await client.chat(headers=bearer("his"))).status != 200
        program.process.send_signal(signal.SIGTERM)
        assert await program.exit_status() == 0


async def test_nor_does_an_earlier_reload_that_is_still_waiting_for_its_disk(lab, monkeypatch):
    _, proxy = await lab.pair(config=TEAM)
    has_hung, is_back = threading.Event(), threading.Event()

    def slow_survey(*arguments, survey_of=effective_config.survey_of):
        has_hung.set(), is_back.wait(60)
        return survey_of(*arguments)

    monkeypatch.setattr(effective_config, "survey_of", slow_survey)
    monkeypatch.setattr(effective_config, "_NEW_SURVEY", 600)
    proxy.path.write_text(config_text(config := proxy.config | {"folders": str(lab.folder)}))
    await until(has_hung.is_set)
    proxy.path.write_text(config_text(config | {"clients": {"bo": "his"}}))

    async def is_refused():
        return (await proxy.chat(headers=bearer("hers"))).status == 401

    await until(is_refused)
    is_back.set()
    await proxy.until_metric("config_reloads_total", 2)
    assert await is_refused()
