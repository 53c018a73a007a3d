"""The socket is passed as systemd passes it. No service manager is run."""

import asyncio
import signal
import subprocess

import httpx

from proxy.simulator.model import Script
from proxy.web.server import bind
from tests.support.client import CHAT
from tests.support.processes import TURNOUT, Program, free_port
from tests.support.waiting import until

AS_SYSTEMD = 'exec 3<&0 0</dev/null; LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"'


async def test_systemds_own_tool_hands_over_a_socket(lab):
    server, address = await lab.server(), f"127.0.0.1:{free_port()}"
    command = ["systemd-socket-activate", "-E", "XDG_STATE_HOME", "-l", address, *TURNOUT, "serve"]
    with Program([*command, "--backend", server.url], lab.folder / "log") as program:
        await program.says("Listening on")
        assert (await (await lab.client(f"http://{address}")).chat()).content == "Paris."


async def test_no_connection_is_refused_or_cut_across_restarts(lab):
    server, served = await lab.server(script=Script(seconds_per_token=0.02), slots=8), []
    with bind("127.0.0.1", 0) as listener:
        url = "http://{}:{}".format(*listener.getsockname())
        kept_alive = await lab.client(url)
        limits = httpx.Limits(max_keepalive_connections=0)
        fresh = await lab.enter(httpx.AsyncClient(base_url=url, limits=limits, timeout=60))

        async def call(http):
            while True:
                served.append((await http.post(CHAT, json=kept_alive.body())).status_code)

        callers = [asyncio.create_task(call(http)) for http in (kept_alive.http, fresh) * 3]
        command = ["sh", "-c", AS_SYSTEMD, "sh", *TURNOUT, "serve", "--backend", server.url]
        try:
            for _ in range(4):
                with subprocess.Popen(command, stdin=listener) as process:
                    try:
                        wanted = len(served) + 60
                        await until(lambda wanted=wanted: len(served) > wanted, 60)
                    finally:
                        process.send_signal(signal.SIGTERM)
                    await until(lambda: process.poll() is not None)
            assert [caller.exception() for caller in callers if caller.done()] == []
        finally:
            for caller in callers:
                caller.cancel()
    assert set(served) == {200}
