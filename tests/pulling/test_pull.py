"""`turnout pull`, `turnout models` and Ollama's pull, with a hub on loopback."""

import asyncio
import json

import pytest

from tests.support.client import bearer
from tests.support.gguf_files import write_gguf, write_model, write_projector
from tests.support.hub import TOKEN, hub_in_use
from tests.support.processes import TURNOUT, Program, free_port, serving, turnout
from tests.support.waiting import until

MIB = 1 << 20
REPOSITORY = "acme/M-GGUF"
SMALL = {"block_count": 2}


@pytest.fixture
async def hub(lab, monkeypatch):
    hub = await hub_in_use(lab, monkeypatch)
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    folder = hub.root / REPOSITORY
    write_model(folder / "M-Q4_K_M.gguf", 2 * MIB, shape=SMALL)
    write_model(folder / "Q8_0/M-Q8_0-00001-of-00002.gguf", 2 * MIB, shape=SMALL)
    write_gguf(folder / "Q8_0/M-Q8_0-00002-of-00002.gguf", {}, {"rest": 2 * MIB})
    write_projector(folder / "mmproj-F16.gguf")
    (hub.root / "acme/plain").mkdir()
    return hub


def run(lab, *arguments, **variables):
    return asyncio.to_thread(turnout, *arguments, cwd=lab.folder, env=variables)


def config_in(lab, text):
    (lab.folder / "routes.yaml").write_text(f"listen: 127.0.0.1:{free_port()}\n{text}")


async def test_a_running_turnout_with_no_config_serves_what_is_pulled(lab, hub):
    async with serving(lab.folder) as (program, url):
        assert "no model yet" in (await run(lab, "models", "--url", url)).stdout
        pulled = await run(lab, "pull", REPOSITORY, "--url", url)
        listed = await run(lab, "models", "--url", url, "--json")
        write_model(lab.folder / "home/models/later.gguf")
        await program.says("has later")
    assert "Taking Q8_0 (5 MiB in 2 parts, with its projector): it needs" in pulled.stderr
    assert ("100% of 2 MiB" in pulled.stderr, "served as M-Q8_0" in pulled.stdout) == (True, True)
    (model,) = json.loads(listed.stdout)["models"]
    assert (model["size_bytes"], model["window"], model["state"]) == (4 * MIB, 131072, "stopped")
    assert "vision" in model["capabilities"]
    assert len(list(lab.folder.glob("home/.cache/huggingface/hub/*/snapshots/*/**/*.gguf"))) == 3


@pytest.mark.parametrize("folder", ["models", "~/.cache/huggingface"])
async def test_a_download_goes_on_after_a_kill(lab, hub, folder):
    config_in(lab, f"folders: {folder}")
    hub.stalls_after, name = MIB + 1, f"{REPOSITORY}:Q4_K_M"
    (hub.root / REPOSITORY / "mmproj-F16.gguf").unlink()
    with Program([*TURNOUT, "pull", name], lab.folder / "log", cwd=lab.folder):
        await until(
            lambda: [
                each for each in lab.folder.rglob("*.incomplete") if each.stat().st_size == MIB
            ],
            60,
        )
    for _ in "12":
        assert "M-Q4_K_M is ready" in (await run(lab, "pull", name)).stdout
    assert [asked for _, asked in hub.fetches] == [None, f"bytes={MIB}-"]
    assert (await run(lab, "models")).stdout.split()[5:10] == [
        "M-Q4_K_M",
        "2",
        "MiB",
        "131072",
        "stopped",
    ]
    assert not list(lab.folder.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("name", "variables", "words"),
    [
        ("acme/typo", {}, "no repository acme/typo. Check its spelling"),
        ("acme/plain", {}, "has no GGUF model"),
        (REPOSITORY, {}, "is gated. Ask for access at http"),
        (REPOSITORY, {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
        (REPOSITORY, {"HF_ENDPOINT": "http://127.0.0.1:1"}, "connection to http://127.0.0.1:1"),
        (f"{REPOSITORY}:Q8_0", {"HF_TOKEN": TOKEN}, "has only"),
        (f"{REPOSITORY}:Q4_K_M", {"HF_TOKEN": TOKEN}, "arrived damaged"),
    ],
)
async def test_a_failure_names_its_cause_and_leaves_no_model(lab, hub, name, variables, words):
    config_in(lab, "folders: models")
    hub.gated.add("M-GGUF")
    hub.claimed_sizes["M-Q8_0-00002-of-00002.gguf"] = 1 << 50
    hub.claimed_checksum = "0" * 64
    result = await run(lab, "pull", name, **variables)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert not list(lab.folder.glob("models/**/*.gguf"))


async def test_what_the_hubs_cache_has_is_not_downloaded_again(lab, hub):
    await run(lab, "pull", f"{REPOSITORY}:Q4_K_M")
    hub.fetches.clear()
    config_in(lab, "folders: models")
    assert "is ready" in (await run(lab, "pull", f"{REPOSITORY}:Q4_K_M")).stdout
    assert (hub.fetches, len(list(lab.folder.glob("models/**/*.gguf")))) == ([], 2)


async def test_a_file_that_the_user_has_changed_is_kept(lab, hub):
    config_in(lab, "folders: models")
    own = write_model(lab.folder / "models" / REPOSITORY / "M-Q4_K_M.gguf", MIB)
    content = own.read_bytes()
    assert "M-Q4_K_M.gguf.old" in (await run(lab, "pull", f"{REPOSITORY}:Q4_K_M")).stderr
    assert own.with_suffix(".gguf.old").read_bytes() == content != own.read_bytes()


async def test_only_the_admin_pulls_through_ollamas_api_and_the_name_then_works(lab, hub):
    (folder := lab.folder / "models").mkdir()
    keys = {"admin_key": "boss", "viewer_key": "eye", "clients": {"ann": "hers", "anonymous": {}}}
    write_model(folder / "old.gguf")
    proxy = await lab.proxy(folders=str(folder), **keys)
    body = {"model": f"hub.example/{REPOSITORY}:Q4_K_M"}
    for key in ("hers", "eye", "none"):
        refusal = await proxy.http.post("/api/pull", json=body, headers=bearer(key))
        assert (refusal.status_code, hub.fetches) == (403, [])
    await proxy.save(models={"old": {"aliases": "*"}})
    answer = await proxy.http.post("/api/pull", json=body, headers=bearer("boss"), timeout=60)
    *steps, last = map(json.loads, answer.text.splitlines())
    assert last == {"status": "success"}
    assert any(each.get("completed") == each.get("total", 0) > 2 * MIB for each in steps)
    for name in (body["model"], REPOSITORY, f"{REPOSITORY}:latest"):
        shown = (await proxy.http.post("/api/show", json={"model": name})).json()
        assert shown["model_info"]["general.basename"] == "M-Q4_K_M"
    assert (await proxy.http.post("/api/pull", json=body)).json() == last
    wrong = {"model": "acme/typo", "stream": False}
    refusal = await proxy.http.post("/api/pull", json=wrong, headers=bearer("boss"), timeout=60)
    assert "no repository" in refusal.json()["error"]
