"""Settings for one of a folder's models, and what the log says of its start."""

import asyncio

import pytest

from proxy.config.loader import parse_config
from proxy.config.problems import ConfigError
from proxy.hosting.start_notices import shown_command
from tests.support.gguf_files import write_projector
from tests.support.waiting import until

NAME = "Qwen3-8B-Q4_K_M"


@pytest.fixture(autouse=True)
def one_model(box, monkeypatch):
    box.install_llama_server(monkeypatch)
    box.model(NAME, 4)


def serving(box, backends=(), **config):
    folder = {"path": str(box.lab.folder / "models"), "env": {"EXTRA": "of the folder"}}
    return box.proxy(dict(backends), folders=folder, **config)


async def start_of(box, proxy, model=NAME):
    reply = await proxy.chat(model=model)
    assert reply.status == 200, reply.error
    return box.starts[-1] | {"line": " ".join(box.starts[-1]["arguments"])}


async def test_an_entry_adds_to_all_that_the_folder_gives(box):
    write_projector(box.lab.folder / "models/mmproj-F16.gguf")
    entry = {"args": "--n-cpu-moe 12 -ub 2048", "context": "32K", "pinned": True, "gpus": "right"}
    proxy = await serving(box, {NAME: entry})
    start = await start_of(box, proxy)
    assert all(each in start["line"] for each in (entry["args"], "--mmproj", "--slot-save-path"))
    assert (start["context"], start["cards"]) == (32768, ["card3"])
    assert start["variables"]["EXTRA"] == "of the folder"
    assert list(await proxy.models()) == [NAME]
    await box.pass_time(1000)
    assert proxy.backend(NAME).has_process


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({}, 131072),
        ({"models": {NAME: {"context": "8K"}}}, 8192),
        ({"model_defaults": {"context": "8K"}}, 8192),
        ({"models": {NAME: {"backends": [{"backend": NAME, "context": "8K"}]}}}, 8192),
        ({"models": {NAME: {"context": "8K"}, "b": {"backends": NAME, "context": "16K"}}}, 16384),
        ({"models": {NAME: {"context": "8K"}, "b": {"backends": NAME}}}, 131072),
        ({"models": {NAME: {"context": "8K"}}, "backends": {NAME: {"context": "64K"}}}, 8192),
    ],
)
async def test_no_window_is_longer_than_the_caps_need(box, config, context):
    assert (await start_of(box, await serving(box, **config)))["context"] == context


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"backends": {NAME: {"context": "32K"}}}, 32768),
        ({"models": {NAME: {"context": "8K"}}}, 8192),
        ({"models": {NAME: {"context": "128K"}}}, 65536),
    ],
)
async def test_a_window_in_the_folders_command_gives_way(box, config, context):
    folder = {"path": str(box.lab.folder / "models"), "command": "llama-server -c 65536"}
    proxy = await box.proxy(**{"backends": {}, **config}, folders=folder)
    assert (await start_of(box, proxy))["context"] == context


@pytest.mark.parametrize("backends", [{}, {NAME: {"args": "-ub 2048"}}])
async def test_the_switch_works_and_a_disabled_folder_stays_off(box, backends):
    proxy = await serving(box, backends, profiles={"games": {"folders": {"enabled": False}}})
    (status,) = (await proxy.http.get("/admin/status")).json()["backends"]
    assert status["can_switch"]
    for verb, code in (("enable", 200), ("disable", 503), ("enable", 200)):
        assert (await proxy.http.post(f"/admin/backends/{NAME}/{verb}")).status_code == 200
        assert (await proxy.chat(model=NAME)).status == code
    await proxy.http.post("/admin/profiles/games")
    refusal = await proxy.http.post(f"/admin/backends/{NAME}/enable")
    assert ("whole folder" in refusal.text, proxy.backend(NAME).enabled) == (True, False)


@pytest.mark.parametrize("is_in_a_profile", [False, True])
async def test_a_misspelt_entry_is_named_and_serves_nothing(box, is_in_a_profile):
    entry = {"backends": {NAME.lower(): {"args": "-ub 2048"}}}
    proxy = await serving(box, **({"profiles": {"later": entry}} if is_in_a_profile else entry))
    (warning,) = (await proxy.http.get("/admin/status")).json()["warnings"]
    assert (f"did you mean `{NAME}`" in warning, list(proxy.fleet.backends)) == (True, [NAME])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("{args: -m other.gguf}", "leave out the model"),
        ("{args: llama-server -ub 1}", "only flags"),
        ("{args: -ub 1, url: localhost:1}", "for a folder's model"),
        ("{args: -c 4096, context: 8K}", "not as both"),
        ("{sleep: true}", "cannot apply"),
        ("{gpus: 04:00.0, place_on: 07:00.0}", "either"),
    ],
)
def test_an_entry_that_cannot_work_is_refused(entry, words):
    with pytest.raises(ConfigError, match=words):
        parse_config(f"folders: models\nbackends:\n  x: {entry}".encode(), "routes.yaml")


@pytest.mark.parametrize(
    ("head", "gib", "args", "kind"),
    [
        ("mtp-Qwen3-8B-Q8_0", 1, None, "draft-mtp"),
        ("MTP/mtp-Qwen3-8B-Q8_0", 1, None, "draft-mtp"),
        ("MTP/Qwen3-8B-Q8_0-MTP", 0.5, None, "draft-mtp"),
        ("eagle3-F16", 1, None, "draft-eagle3"),
        ("mtp-Qwen3-8B-Q8_0", 12, None, None),
        ("mtp-Qwen3-32B", 1, None, None),
        ("mtp-Qwen3-8B-Q8_0", 1, "--spec-type none", None),
    ],
)
async def test_its_own_draft_head_is_used_if_it_fits(box, head, gib, args, kind):
    box.model(head, gib, shape={"block_count": 1})
    line = (await start_of(box, await serving(box, {NAME: {"args": args}})))["line"]
    assert f"{head}.gguf --spec-type {kind}" in line if kind else head not in line


async def test_a_draft_head_that_the_server_refuses_is_left_out(box):
    box.model("dspark-Qwen3-8B", 1, shape={"block_count": 1})
    assert "dspark" not in (await start_of(box, await serving(box)))["line"]
    assert len(box.starts) == 2


async def test_a_start_tells_its_card_window_memory_command_and_progress(box, caplog):
    proxy = await serving(box, {NAME: {"context": "32K", "place_on": "left"}})
    loading = box.flag(f"{NAME}.loading")
    asking = asyncio.create_task(proxy.chat(model=NAME))
    await until(lambda: f"has been loading for 3 s: {NAME} is loading" in caplog.text)
    loading.unlink()
    await asking
    assert f"{NAME} on left, with a window of 32,768 tokens and about 8." in caplog.text
    assert "runs: llama-server --jinja -m " in caplog.text


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", "s3 cret"],
        ["--hf-token=s3cret"],
        ["-e", "HF_TOKEN=s3cret"],
        ["x --api-key s3cret"],
    ],
)
def test_a_shown_command_hides_keys(words):
    shown = shown_command(["serve", *words, "--max-tokens", "77"])
    assert ("cret" in shown, shown.endswith("--max-tokens 77")) == (False, True)
