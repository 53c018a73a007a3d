import asyncio
import socket

import pytest

from proxy.simulator.model import Script
from tests.support.processes import turnout
from tests.support.waiting import until

NAME = "pool.test"


@pytest.fixture
def addresses(monkeypatch):
    """What the name stands for. With none, the lookup fails."""
    found, real = [], socket.getaddrinfo

    def look_up(host, *rest, **options):
        if host != NAME:
            return real(host, *rest, **options)
        if not found:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return [each for address in found for each in real(address, *rest, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return found


async def pool(lab, script=None):
    first = await lab.server(script=script, slots=1)
    second = await lab.server(script=script, slots=1, host="127.0.0.2", port=first.port)
    backends = {"pool": {"url": f"http://{NAME}:{first.port}", "replicas": True}}
    return first, second, await lab.proxy(backends=backends, model={})


async def test_each_address_has_its_own_slots_and_one_that_leaves_is_drained(lab, addresses):
    addresses += ["127.0.0.1", "127.0.0.2"]
    first, second, proxy = await pool(lab, Script(pause_at=1))
    asking = asyncio.gather(*(proxy.chat(f"Number {n}") for n in range(3)))
    await until(lambda: first.active and second.active and proxy.scheduler.queued)
    addresses.pop()
    await until(lambda: len(proxy.fleet.catalog.models["sim"].targets) == 1)
    first.gate.set(), second.gate.set()
    served = sorted(reply.backend for reply in await asking if reply.content == "Paris.")
    assert served == ["pool@127.0.0.1", "pool@127.0.0.1", "pool@127.0.0.2"]
    assert second.requests[0].headers["host"] == f"{NAME}:{first.port}"


async def test_a_failed_lookup_keeps_the_last_list_and_health_is_by_address(lab, addresses, caplog):
    first, _, proxy = await pool(lab)
    assert (await proxy.chat()).status == 503
    addresses += ["127.0.0.1", "127.0.0.2"]
    await proxy.until_metric("backend_up", 2)
    addresses.clear()
    await until(lambda: "its last addresses are kept" in caplog.text)
    await first.stop()
    assert (await proxy.chat()).backend == "pool@127.0.0.2"


async def test_a_toggle_covers_every_address(lab, addresses):
    addresses += ["127.0.0.1", "127.0.0.2"]
    *_, proxy = await pool(lab)
    assert (await proxy.post("/admin/backends/pool/disable", {})).status == 200
    assert (await proxy.chat()).status == 503
    assert (await proxy.post("/admin/backends/pool/enable", {})).status == 200
    await proxy.until_metric("backend_up", 2)


async def test_check_probes_each_address(lab):
    url = (await lab.server()).url.replace("127.0.0.1", "localhost")
    text = f"listen: 127.0.0.1:1\nbackends: {{pool: {{url: '{url}', replicas: true}}}}"
    (lab.folder / "routes.yaml").write_text(text)
    done = await asyncio.to_thread(turnout, "check", "--probe", cwd=lab.folder)
    assert done.returncode == 0 and "sim on pool@127.0.0.1" in done.stdout, done.stderr
