"""The log as `turnout serve` writes it."""

import contextlib
import fcntl
import json
import os
import re
import subprocess

import pytest

from tests.support.lab import config_text
from tests.support.processes import TURNOUT, free_port, serving
from tests.support.waiting import until


@pytest.mark.parametrize("style", ["text", "json"])
async def test_the_lines_of_a_good_and_a_bad_request(lab, style):
    config = {"backends": {"a": await lab.server()}, "log": {"format": style}}
    (lab.folder / "routes.yaml").write_text(config_text(config))
    async with serving(lab.folder) as (program, url):
        client = await lab.client(url)
        await client.chat(headers={"x-request-id": "good"})
        await client.chat(model='no "such"\none', headers={"x-request-id": "bad"})
        await program.says("bad")
    good, bad = [re.sub(r"\d+\.\d+(?=[ ,])", "S", n) for n in program.output.splitlines()[-2:]]
    error = 'the model `no "such"\none` does not exist; the models are: sim'
    if style == "text":
        assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", good[:20])
        assert good[20:] == (
            "INFO    request outcome=ok status=200 path=/v1/chat/completions model=sim backend=a "
            "client=anonymous seconds=S prompt_tokens=6 completion_tokens=2 id=good"
        )
        assert bad.endswith(f"client=anonymous seconds=S error={json.dumps(error)} id=bad")
    else:
        good, bad = (json.loads(line.replace(": S", ": 0")) for line in (good, bad))
        assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}\+00:00", good.pop("time"))
        assert good == {
            "level": "info",
            "message": "request",
            "outcome": "ok",
            "status": 200,
            "path": "/v1/chat/completions",
            "model": "sim",
            "backend": "a",
            "client": "anonymous",
            "seconds": 0,
            "prompt_tokens": 6,
            "completion_tokens": 2,
            "id": "good",
        }
        assert (bad["outcome"], bad["status"], bad["error"]) == ("rejected", 404, error)


@pytest.mark.parametrize("is_read_later", [False, True])
async def test_a_pipe_that_nobody_reads_stops_neither_requests_nor_the_exit(lab, is_read_later):
    server, port = await lab.server(), free_port()
    small_queue = "import proxy.core.log as l; l._MOST_WAITING_LINES = 5; import proxy.__main__"
    command = [TURNOUT[0], "-c", small_queue, "serve", "--backend", server.url]
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    os.set_blocking(reading, False)
    process = subprocess.Popen([*command, "--listen", f"127.0.0.1:{port}"], stderr=writing)
    seen = bytearray()

    def log_says(words):
        with contextlib.suppress(BlockingIOError):
            seen.extend(os.read(reading, 1 << 16))
        return words in seen

    try:
        await until(lambda: log_says(b"is serving"), 60)
        client = await lab.client(f"http://127.0.0.1:{port}")
        assert {(await client.chat()).status for _ in range(80)} == {200}
        assert await client.metric("log_lines_dropped_total") >= 40
        if is_read_later:
            await until(lambda: log_says(b"lines of this log could not be written"))
        process.terminate()
        await until(lambda: process.poll() == 0)
    finally:
        process.kill()
        process.wait()
        os.close(reading)
        os.close(writing)
