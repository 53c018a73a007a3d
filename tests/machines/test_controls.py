"""An operator sees and steers another machine from the front."""

import asyncio
import json

import pytest

from tests.support.cards import GIB
from tests.support.processes import free_port, turnout
from tests.support.waiting import until

KEYS = {"api_key": "the-front-key", "admin_key": "the-admin-key"}


@pytest.fixture
async def attic(box):
    backends = {name: box.backend(name, 8, on=["left"]) for name in ("sim", "coder")}
    return await box.proxy(
        backends, clients={"front": KEYS["api_key"]}, admin_key=KEYS["admin_key"]
    )


async def front_of(box, attic, **keys):
    front = await box.lab.proxy(backends={"attic": {"url": attic.url, **KEYS, **keys}})

    async def run(*arguments, status=0):
        where = ("-c", front.path) if arguments[0] == "gpus" else ("--url", front.url)
        result = await asyncio.to_thread(
            turnout, *arguments, *where, env={"TURNOUT_SYSFS": "/none"}
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return front, run


async def test_load_logs_and_unload_reach_the_machines_server(box, attic):
    front, run = await front_of(box, attic)
    assert "name one of its models (attic/sim, attic/coder)" in await run("logs", "attic", status=1)
    assert (await run("load", "sim")).startswith("sim is loaded on attic, after")
    assert (box.used("card1"), await front.metric("machine_model_loaded", model="sim")) == (8, 1)
    for name in ("sim", "attic", "attic/sim"):
        assert await run("logs", name) == "sim is loading\n"
    assert await run("unload", "sim") == "Unloaded attic/sim.\n"
    assert (box.used("card1"), await run("unload", "sim")) == (0, "sim was not loaded.\n")
    for name in ("sim", "coder"):
        await front.admin(f"models/{name}/load")
    assert await run("unload", "--all") == "Unloaded attic/coder, attic/sim.\n"


async def test_unloading_a_model_that_both_have_leaves_the_machines_others(box, attic):
    backends = {"coder": box.backend("coder", 8, on=["right"]), "attic": {"url": attic.url, **KEYS}}
    front = await box.proxy(backends)
    for name in ("sim", "coder"):
        await front.admin(f"models/{name}/load", backend="attic")
    assert (await front.admin("models/coder/unload"))["unloaded"] == ["attic/coder"]
    assert attic.backend("sim").state == "up"


async def test_load_does_not_trust_an_old_report(box, attic):
    front, _ = await front_of(box, attic)
    await front.save(poll="1h")
    await front.admin("models/sim/load")
    await attic.http.post("/admin/unload", headers={"x-api-key": KEYS["admin_key"]})
    await front.admin("models/sim/load")
    assert len(box.starts) == 2
    await attic.http.post("/admin/gpus/left/disable", headers={"x-api-key": KEYS["admin_key"]})
    refusal = await front.admin("models/coder/load", 503)
    assert "left is disabled" in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("key", "fix"), [(None, "Give the backend"), ("wrong-key", "does not take")]
)
async def test_without_the_admin_key_only_load_works(box, attic, key, fix):
    _, run = await front_of(box, attic, admin_key=key)
    await run("load", "sim")
    assert fix in await run("unload", "sim", status=1)
    assert fix in await run("logs", "sim", status=1)
    assert fix in await run("unload", "--all")
    assert box.used("card1") == 8


async def test_its_cards_are_listed_under_its_name(box, attic):
    front, run = await front_of(box, attic)
    await front.admin("models/sim/load")
    await front.until_metric("gpu_memory_free_bytes", 16 * GIB, gpu="attic/left")
    assert await front.metric("gpu_memory_total_bytes", gpu="attic/right") == 24 * GIB
    for command in ("gpus", "status"):
        (line,) = (each for each in (await run(command)).splitlines() if "attic/left" in each)
        assert ("16.0 GiB" in line, "sim (8.0 GiB)" in line) == (True, True)
    assert [each["machine"] for each in json.loads(await run("gpus", "--json"))] == ["attic"] * 2
    assert "on attic" in await run("disable", "attic/left", status=1)

    await attic.stop()
    await until(lambda: front.backend("attic").state == "down")
    cards = (await front.http.get("/admin/status")).json()["gpus"]
    assert (cards[0]["name"], cards[0]["free_bytes"]) == ("attic/left", None)


async def test_one_clients_keep_alive_does_not_unload_anothers_model(box, attic):
    front, _ = await front_of(box, attic)
    await front.save(clients={"ann": "key-of-ann", "bob": "key-of-bob"})
    await front.chat(headers={"x-api-key": "key-of-ann"})
    await front.chat(headers={"x-api-key": "key-of-bob"}, keep_alive=0)
    await box.pass_time(2)
    assert box.used("card1") == 8
    await box.pass_time(1)
    await front.chat(headers={"x-api-key": "key-of-bob"}, model="coder")
    await until(lambda: front.backend("attic").facts.models["coder"].loaded)
    await front.chat(headers={"x-api-key": "key-of-bob"}, model="coder", keep_alive=0)
    await until(lambda: attic.backend("coder").state == "stopped")
    assert await attic.metric("requests_total") == 4


async def test_check_tries_the_keys_and_the_way_to_wake(lab):
    back = await lab.proxy(await lab.server(), admin_key="the-admin-key")
    backends = {
        "attic": {"url": back.url, "admin_key": "a-wrong-key"},
        "pc": {"url": f"127.0.0.1:{free_port()}", "wake": {"command": "wakeonlann"}},
    }
    (lab.folder / "routes.yaml").write_text(json.dumps({"backends": backends}))
    said = (await asyncio.to_thread(turnout, "check", cwd=lab.folder)).stderr
    assert "attic does not take its `admin_key`" in said
    assert "does not answer: connection refused" in said
    assert "`wakeonlann` is not a program" in said


async def test_init_writes_a_front(lab):
    machines = [await lab.proxy(await lab.server(models=[name])) for name in ("one", "two")]
    urls = [each.url for each in machines]
    result = await asyncio.to_thread(turnout, "init", *urls, cwd=lab.folder)
    assert f"machine-2 at {urls[1]}: serves two" in result.stdout
    text = (lab.folder / "routes.yaml").read_text()
    assert '# admin_key: "${MACHINE_1_ADMIN_KEY}"' in text
    checked = await asyncio.to_thread(turnout, "check", cwd=lab.folder)
    assert (checked.returncode, checked.stderr) == (0, "")
