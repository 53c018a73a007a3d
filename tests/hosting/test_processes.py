import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from proxy.config import commands
from proxy.config.schema import Config
from proxy.gpus.cards import Card
from proxy.hosting import gpu_env
from proxy.reload.config_warnings import about_sizes
from tests.support.cards import NVIDIA_UUIDS
from tests.support.lab import config_text
from tests.support.processes import serving, turnout
from tests.support.waiting import until

BY_INDEX = {"CUDA_VISIBLE_DEVICES": "2", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


async def test_requests_join_one_start_which_does_not_count_as_queueing(box):
    loading = box.flag("sim.loading")
    proxy = await box.proxy(
        {"sim": box.backend("sim", 8)}, timeouts={"queue": "2s"}, heartbeat="50ms"
    )
    assert ((await proxy.http.get("/ready")).status_code, list(await proxy.models())) == (
        200,
        ["sim"],
    )
    assert box.starts == []
    requests = [asyncio.create_task(proxy.chat(stream=True)) for _ in range(5)]
    await until(lambda: proxy.backend("sim").lifecycle.seconds_starting > 2.2)
    loading.unlink()
    assert {reply.content for reply in await asyncio.gather(*requests)} == {"I am sim"}
    assert len(box.starts) == await proxy.metric("backend_starts_total", result="ok") == 1
    assert await proxy.metric("backend_load_seconds_count", backend="sim") == 1


async def test_cards_are_handed_over_by_uuid_and_contradicting_variables_are_cleared(
    real_box, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    note = "{gpus}; $(touch x) {other}"
    backend = real_box.backend("sim", 8, "--note", note, gpu_count=2, env={"EXTRA": "{gpus}"})
    assert (await (await real_box.proxy({"sim": backend})).chat()).status == 200
    both = "GPU-1a2b3c4d5e6f7081,GPU-8accafcdfee6fc4f"
    assert real_box.starts[0]["variables"] == {
        "ROCR_VISIBLE_DEVICES": both,
        "HIP_VISIBLE_DEVICES": "0,1",
        "EXTRA": both,
    }
    assert real_box.starts[0]["note"] == note.replace("{gpus}", both)


@pytest.mark.parametrize(
    ("on", "variables"),
    [
        ([NVIDIA_UUIDS[0]], {"CUDA_VISIBLE_DEVICES": NVIDIA_UUIDS[0]}),
        ([], {"HIP_VISIBLE_DEVICES": "1"}),
    ],
)
async def test_a_card_with_no_reading_is_tried_and_no_card_changes_nothing(
    box, monkeypatch, on, variables
):
    for name in [name for name in os.environ if "VISIBLE" in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert (await (await box.proxy({"sim": box.backend("sim", 8, on=on)})).chat()).status == 200
    assert box.starts[0]["variables"] == variables


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        ("/opt/venv/bin/vllm serve m", BY_INDEX),
        ("python -m vllm.entrypoints.openai.api_server", BY_INDEX),
        ("llama-server -m /vllm/m.gguf", {"CUDA_VISIBLE_DEVICES": NVIDIA_UUIDS[2]}),
    ],
)
def test_only_vllm_gets_its_card_by_index(command, variables):
    card = Card("nvidia", NVIDIA_UUIDS[2], index=2)
    assert gpu_env.with_cards({"HIP_VISIBLE_DEVICES": "0"}, [card], command.split()) == variables


async def test_a_backends_own_card_variables_win(box):
    own = {"HIP_VISIBLE_DEVICES": "0", "ROCR_VISIBLE_DEVICES": "GPU-8accafcdfee6fc4f"}
    await (await box.proxy({"sim": box.backend("sim", 8, on=["left"], env=own)})).chat()
    assert box.starts[0]["variables"] == own


@pytest.mark.parametrize(("flag", "warnings"), [("--other", 1), ("--device", 0)])
async def test_a_vulkan_build_that_would_ignore_its_card_is_warned_of(box, caplog, flag, warnings):
    command = ["sh", "-c", "echo ggml_vulkan: Found 2 Vulkan devices:", flag, "{port}"]
    proxy = await box.proxy({"sim": box.backend("sim", 8, on=["left"], command=command)})
    await proxy.chat()
    assert caplog.text.count("backend sim runs on Vulkan") == warnings
    checked = await asyncio.to_thread(turnout, "check", "-c", proxy.path)
    assert checked.stderr.count("backend sim runs on Vulkan") == warnings


async def test_with_no_proc_a_wrappers_server_is_ended_by_its_process_group():
    wrapper = ["sh", "-c", "sleep 600 & echo $!; wait"]
    as_on_macos = "from proxy.hosting import reaper as k; k._PROC /= 'no'"
    as_on_macos += f"; k._GRACE_SECONDS = 0.5; k.main([], {wrapper})"
    with subprocess.Popen(
        [sys.executable, "-c", as_on_macos], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as reaper:
        server = int(reaper.stdout.readline())
        assert is_alive(server)
    await until(lambda: not is_alive(server))


def test_a_command_is_refused_on_windows(monkeypatch):
    monkeypatch.setattr(commands, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(ValueError, match="cannot start servers on Windows"):
        Config.model_validate({"backends": {"a": {"command": "server.exe --port {port}"}}})


async def test_preload_idle_stop_pinned_and_stop_command(box):
    stopped = box.lab.folder / "stopped"
    backends = {
        "a": box.backend(
            "a", 8, preload=True, idle_stop="100ms", stop_command=["touch", str(stopped)]
        ),
        "p": box.backend("p", 8, preload=True, idle_stop="100ms", pinned=True),
    }
    proxy = await box.proxy(backends)
    await proxy.until_metric("backend_stops_total", 1, backend="a", reason="idle")
    await until(lambda: stopped.exists() and box.used("card1") + box.used("card3") == 8)
    assert (await proxy.chat(model="a")).content == "I am a"
    assert sorted(start["name"] for start in box.starts) == ["a", "a", "p"]
    assert await proxy.metric("backend_stops_total", backend="p") == 0


async def test_a_start_that_fails_is_tried_on_another_card(box):
    proxy = await box.proxy({"sim": box.backend("sim", 8, "--fail-on", "card1")})
    assert (await proxy.chat()).status == 200
    assert box.placements == [("sim", "card1"), ("sim", "card3")]


async def test_a_start_that_fails_tells_the_cause_backs_off_and_others_serve(box):
    backends = {
        "a": box.backend("a", 8, "--fail-on", "card1", on=["left"]),
        "b": box.backend("b", 8),
    }
    proxy = await box.proxy(backends, models={"only-a": "a", "sim": {"backends": ["a", "b"]}})
    assert (await proxy.chat()).backend == "b"
    reply = await proxy.chat(model="only-a", stream=True)
    assert reply.status == 503
    assert (
        "failed to start on left; it exited with status 1: cudaMalloc failed: out of memory"
        in reply.error["message"]
    )
    assert [name for name, _ in box.placements] == ["a", "b"]

    await proxy.save(backends=backends | {"a": box.backend("a", 8)})  # a fix needs no waiting
    assert (await proxy.chat(model="only-a")).content == "I am a"


async def test_a_missing_program_is_named_and_tried_again_after_the_pause(box):
    proxy = await box.proxy({"sim": {"command": "no-such-server --port {port}"}})
    for tries in (1, 2):
        await until(lambda: proxy.backend("sim").phase == "stopped")
        assert "cannot run no-such-server: No such file" in (await proxy.chat()).error["message"]
        assert await proxy.metric("backend_starts_total", result="failed") == tries


async def test_a_start_that_takes_too_long_is_ended(box):
    command = ["sh", "-c", "echo pid $$ is still loading; exec sleep 600"]
    with socket.socket() as reserved:  # Another test's server could take a port that is free.
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        backend = {"command": command, "url": url, "timeouts": {"start": "1s"}}
        message = (await (await box.proxy({"sim": backend})).chat()).error["message"]
    assert "not ready within 1 s (connection refused), and it said: pid " in message
    assert not is_alive(message.split("pid ")[1].split()[0])


async def test_a_server_that_dies_is_started_again_for_the_next_request(real_box):
    proxy = await real_box.proxy({"sim": real_box.backend("sim", 8)})
    await proxy.chat()
    os.kill(real_box.starts[0]["pid"], signal.SIGKILL)
    await proxy.until_metric("backend_stops_total", 1, reason="exited")
    assert ((await proxy.chat()).status, len(real_box.starts)) == (200, 2)


async def test_a_reload_keeps_unchanged_servers_and_drains_and_stops_the_rest(real_box):
    backends = {
        name: real_box.backend(name, 2) for name in ("same", "changed", "disabled", "removed")
    }
    proxy = await real_box.proxy(backends)
    flags = [real_box.flag(f"{name}.paused") for name in backends]
    running = [asyncio.create_task(proxy.chat(model=name, stream=True)) for name in backends]
    await proxy.until_metric("completion_tokens_total", 4)
    pids = {start["name"]: start["pid"] for start in real_box.starts}

    await proxy.save(
        backends={
            "same": backends["same"] | {"idle_stop": "1h"},
            "changed": real_box.backend("anew", 2),
            "disabled": backends["disabled"] | {"enabled": False},
        }
    )
    waiting = asyncio.create_task(proxy.chat(model="changed"))
    await proxy.until_queued(1)
    assert all(map(is_alive, pids.values()))
    for flag in flags:
        flag.unlink()

    assert [reply.content for reply in await asyncio.gather(*running)] == [
        f"I am {n}" for n in backends
    ]
    assert (await waiting).content == "I am anew"
    await until(lambda: [name for name, pid in pids.items() if is_alive(pid)] == ["same"])


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
async def test_no_process_outlives_the_proxy(box, ending):
    config = {"backends": {"sim": box.backend("sim", 0, "--detach", on=[])}}
    (box.lab.folder / "routes.yaml").write_text(config_text(config))
    async with serving(box.lab.folder) as (program, url):
        assert (await (await box.lab.client(url)).chat()).status == 200
        pids = [box.starts[0]["pid"], box.starts[0]["detached"]]
        assert all(map(is_alive, pids))
        program.process.send_signal(ending)
        assert await program.exit_status() == (0 if ending == signal.SIGTERM else -9)
        await until(lambda: not any(map(is_alive, pids)))


async def test_a_server_gets_no_callers_key_that_it_does_not_use_and_shows_none(
    box, monkeypatch, caplog
):
    caplog.set_level("DEBUG", "turnout")
    variables = ("ADMIN", "ANN", "BO", "CY", "COPY", "TURNOUT_ADMIN_KEY", "OTHER")
    for name in variables:
        monkeypatch.setenv(name, "Bearer literal-key" if name == "COPY" else f"value-of-{name}")
    seen = box.lab.folder / "environment"
    script = f"env > {seen}; echo error {'x' * 285} $CY; echo error $CY literal-key; exit 1"
    backend = {"command": ["sh", "-c", script, "{port}"], "api_key": "${BO}"}
    clients = {"ann": "sk-${ANN}", "bo": {"api_key": "${BO}"}, "cy": "${CY}", "di": "literal-key"}
    proxy = await box.proxy({"sim": backend}, admin_key="${ADMIN}", clients=clients)
    message = (await proxy.chat(headers={"x-api-key": "literal-key"})).error["message"]
    inherited = {line.partition("=")[0] for line in seen.read_text().splitlines()}
    assert inherited & {*variables, "PATH"} == {"BO", "CY", "OTHER", "PATH"}
    assert message.endswith("x [key] | error [key] [key]))")
    status = await proxy.http.get("/admin/status", headers={"x-api-key": "value-of-ADMIN"})
    assert not re.search("value-|literal-key", message + status.text + caplog.text)


async def test_a_running_server_keeps_its_card_and_its_process_through_edits(real_box):
    backend = real_box.backend("sim", 8, on=["left"])
    proxy = await real_box.proxy({"old": backend}, models={"sim": "old"})
    await proxy.chat()
    first = (await proxy.http.get("/admin/status")).json()["recent"][0]
    (attempt,), waits = first["attempts"], (first["loading_seconds"], first["waiting_seconds"])
    assert waits[0] > 0 and sum(waits) <= attempt["began"] + 0.002
    gpus = {"left": {"pci": "04:00.0", "reserve": "1GiB"}}
    await proxy.save(gpus=gpus, backends={"new": backend}, models={"sim": "new"})
    (shown,) = (await proxy.http.get("/admin/status")).json()["backends"]
    assert (shown["name"], shown["state"], shown["gpus"]) == ("new", "up", ["left"])
    assert ((await proxy.chat()).backend, len(real_box.starts)) == ("new", 1)


@pytest.mark.parametrize(
    ("error", "status", "starts"),
    [
        ("decode() failed: vk::Queue::submit: ErrorDeviceLost", 200, 2),
        ("Failed to parse messages: vk::Queue::submit: ErrorDeviceLost", 400, 1),
    ],
)
async def test_only_a_server_that_has_lost_its_gpu_is_started_again(box, error, status, starts):
    box.flag("sim.fails").write_text(error)
    proxy = await box.proxy({"sim": box.backend("sim", 8)})
    assert [(await proxy.chat()).status for _ in range(4)] == [status] * 4
    assert len(box.starts) == starts


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("kill -9 $$", "killed by signal 9 (SIGKILL, which the system also sends"),
        ("kill -11 $$", "ended by signal 11 (Segmentation fault) and named no cause"),
        ("exit 3", "exited with status 3 and named no cause; its last lines were: all is well"),
    ],
)
async def test_harmless_lines_are_not_given_as_the_cause_of_an_end(box, ending, words):
    backend = {"command": ["sh", "-c", f"ulimit -c 0; echo all is well; {ending}", "{port}"]}
    proxy = await box.proxy({"sim": backend})
    assert words in (await proxy.chat()).error["message"]


async def test_vllm_is_started_only_where_its_share_of_the_card_is_free(box):
    share = ("--engine", "vllm", "--gpu-memory-utilization", "0.9")
    backends = {"other": box.backend("other", 8, on=["left"])}
    backends["small"] = box.backend("small", 2, *share, on=["left"])
    proxy = await box.proxy(backends)
    for name in ("other", "small", "other"):
        assert (await proxy.chat(model=name)).content == f"I am {name}"
    assert [name for name, _ in box.placements] == ["other", "small", "other"]
    assert await proxy.metric("backend_evictions_total") == 1
    (warning,) = about_sizes(proxy.fleet.config, proxy.fleet.gpus)
    assert "vLLM starts only with 21.6 GiB free" in warning
