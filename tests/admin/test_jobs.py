from proxy.simulator.model import Script
from tests.support.client import bearer
from tests.support.waiting import until


async def jobs_of(proxy):
    return (await proxy.http.get("/admin/status")).json()["jobs"]


async def test_a_job_is_started_once_and_cancelling_it_frees_its_slot(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0))
    started = [(await proxy.http.post("/admin/jobs/probe?name=sim")).json() for _ in "12"]
    await until(lambda: server.active)
    assert [each["id"] for each in started] == [each["id"] for each in await jobs_of(proxy)] * 2
    await proxy.http.post(f"/admin/jobs/{started[0]['id']}/cancel")
    await until(lambda: not server.active)
    assert [each["state"] for each in await jobs_of(proxy)] == ["cancelled"]


async def test_only_so_many_jobs_are_kept_and_each_says_why_it_failed(lab):
    _, proxy = await lab.pair()
    for number in range(70):
        await proxy.http.post(f"/admin/jobs/load?name=m{number}")
    jobs = await jobs_of(proxy)
    assert (len(jobs), jobs[-1]["name"], jobs[-1]["state"]) == (64, "m69", "failed")
    assert "sim" in jobs[-1]["text"]
    assert (await proxy.http.post("/admin/jobs/dance")).status_code == 400
    assert (await proxy.http.post("/admin/probes", json={"cards": [1]})).status_code == 400


async def test_a_viewer_reads_findings_and_settings_but_starts_and_stores_nothing(lab):
    _, proxy = await lab.pair(config={"admin_key": "boss", "viewer_key": "eye"})
    for path in ("probes", "agents?model=sim"):
        assert (await proxy.http.get(f"/admin/{path}", headers=bearer("eye"))).status_code == 200
    for path in ("probes", "jobs/probe?name=sim", "jobs/1/cancel"):
        assert (await proxy.http.post(f"/admin/{path}", headers=bearer("eye"))).status_code == 403


async def test_findings_outlast_a_probe_that_got_no_reply_but_not_a_change_of_server(lab):
    _, proxy = await lab.pair()

    async def cards():
        return (await proxy.http.get("/admin/probes")).json()["cards"]

    found = {"model": "sim", "backend": "a", "checks": {"answers": ["ok", "It answers."]}}
    await proxy.http.post("/admin/probes", json={"cards": [found, found | {"error": "busy"}]})
    assert [each["summary"] for each in await cards()] == ["1 passed"]
    await proxy.save(backends={"a": await lab.server()})
    await proxy.fleet.wait_for_first_probes()
    assert await cards() == []
