"""The commands that an operator runs, against `turnout serve` as a real process."""

import asyncio
import json

from proxy.config.loader import Startup
from proxy.simulator.model import Script
from tests.support.cards import Sysfs
from tests.support.certificates import make_certificate
from tests.support.gguf_files import write_model
from tests.support.isolation import on_loopback_only
from tests.support.lab import config_text
from tests.support.processes import TURNOUT, Program, free_port, turnout
from tests.support.waiting import until
from tests.support.wire import failing


async def run(lab, *arguments, **environment):
    return await asyncio.to_thread(turnout, *arguments, cwd=lab.folder, env=environment)


def squeezed(text):
    return [" ".join(line.split()) for line in text.splitlines()]


async def test_from_init_to_a_backend_toggled_off_and_on(lab):
    server, port = await lab.server(script=Script(pause_at=1)), free_port()
    Sysfs(lab.folder / "sys").add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    written = await run(lab, "init", server.url, TURNOUT_SYSFS=str(lab.folder / "sys"))
    assert "serves sim" in written.stdout
    path = lab.folder / "routes.yaml"
    assert Startup.from_file(path).config.gpus["amd-1"].uuid == "GPU-1a2b3c4d5e6f7081"
    original = path.read_text().replace(":4000", f":{port}") + "admin_key: boss\n"
    path.write_text(original)
    assert "exists already" in (await run(lab, "init", server.url)).stderr

    with Program([*TURNOUT, "serve"], lab.folder / "log", cwd=lab.folder) as program:
        await program.says("serving at")
        client = await lab.client(f"http://127.0.0.1:{port}")
        reply = asyncio.create_task(client.chat(stream=True))
        await until(lambda: server.active)
        assert squeezed((await run(lab, "status")).stdout)[1].startswith("llamacpp up llamacpp 1/4")

        waiting = asyncio.create_task(run(lab, "disable", "llamacpp", "--wait"))
        await program.says("enabled is now false")
        assert path.read_text() == original.replace("enabled: true", "enabled: false")
        assert (await client.chat()).status == 503
        assert "finishing 1 request" in (await run(lab, "disable", "llamacpp")).stdout
        assert not waiting.done()
        server.gate.set()
        assert ((await waiting).stdout, (await reply).content) == (
            "llamacpp is disabled.\n",
            "Paris.",
        )

        assert json.loads((await run(lab, "enable", "llamacpp", "--json")).stdout)["enabled"]
        assert ((await client.chat()).status, path.read_text()) == (200, original)

        path.write_text(original + "pol: 1s\n")
        refused = await run(lab, "reload")
        assert (refused.returncode, "did you mean `poll`" in refused.stderr) == (1, True)
        assert "not applied: routes.yaml:" in (await run(lab, "status")).stdout
        path.write_text(original + "x: [")
        assert "not valid YAML" in (await run(lab, "disable", "llamacpp")).stderr
        assert "key is missing" in (await run(lab, "status", "--url", client.url)).stderr


@on_loopback_only
async def test_init_finds_servers_on_the_usual_ports_and_passes_over_other_programs(lab):
    home = dict.fromkeys(("HOME", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"), str(lab.folder))
    assert "no model server answers" in (await run(lab, "init", **home)).stderr
    write_model(lab.folder / ".lmstudio/models/org/repo/tiny.gguf")
    assert "models holds tiny" in (await run(lab, "init", "-c", "files.yaml", **home)).stdout
    (folder,) = Startup.from_file(lab.folder / "files.yaml").config.folders
    assert folder.path == "~/.lmstudio/models"
    await lab.server("ollama", port=11434, models=["odd\nname: x"])
    await lab.server("vllm", port=8000)
    (await lab.server(port=8080)).replaced_routes["/v1/models"] = failing(404, "some web app")
    await run(lab, "init")
    assert list(Startup.from_file(lab.folder / "routes.yaml").config.backends) == ["vllm", "ollama"]


async def test_tls(lab):
    make_certificate(lab.folder)
    port, path = free_port(), lab.folder / "routes.yaml"
    config = {"backends": {"a": await lab.server()}, "listen": f"127.0.0.1:{port}"}
    for key, words in (("gone.pem", "gone.pem cannot be read"), ("cert.pem", "its own key")):
        path.write_text(config_text(config | {"tls": {"cert": "cert.pem", "key": key}}))
        assert words in (await run(lab, "serve")).stderr
    path.write_text(config_text(config | {"tls": {"cert": "cert.pem", "key": "key.pem"}}))
    with Program([*TURNOUT, "serve"], lab.folder / "log", cwd=lab.folder) as program:
        await program.says("serving at https")
        assert (await (await lab.client(f"https://127.0.0.1:{port}")).chat()).content == "Paris."
        assert (await run(lab, "reload")).stdout == "Nothing changed.\n"


@on_loopback_only
async def test_listening_beyond_loopback_with_no_keys_warns(lab):
    command = [*TURNOUT, "serve", "--listen", "0.0.0.0:0", "--backend", (await lab.server()).url]
    with Program(command, lab.folder / "log") as program:
        assert await program.says("anyone who can reach this port")
