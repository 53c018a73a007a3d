import resource

from tests.support.lab import config_text
from tests.support.processes import serving


async def test_running_out_of_descriptors_is_blamed_on_no_backend_and_not_on_the_file(lab):
    server = await lab.server()
    config = {"backends": {"a": f"localhost:{server.port}"}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    async with serving(lab.folder) as (program, url):
        client, pid = await lab.client(url), program.process.pid
        await client.until_metric("backend_up", 1)
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        await server.stop()  # so that every probe needs a new socket
        await server.start()
        await program.says("could not be probed: Turnout has run out of file descriptors")
        reply, reload = await client.chat(), await client.http.post("/admin/reload")
        assert (reply.status, reply.error["code"]) == (503, "out_of_descriptors")
        assert reload.status_code == 503
        status = (await client.http.get("/admin/status")).json()
        assert (status["backends"][0]["state"], status["config"]["problems"]) == ("up", [])
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
        assert (await client.chat()).content == "Paris."
        assert await client.metric("config_reloads_total", result="rejected") == 0
