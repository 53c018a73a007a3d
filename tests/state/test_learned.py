import json
import signal
from dataclasses import asdict
from pathlib import Path

import pytest

from proxy.config.section import merged
from proxy.state import learned_format
from tests.support.client import assistant, user, words
from tests.support.processes import serving
from tests.support.waiting import until

VERSION_1 = Path(__file__).parents[1] / "data" / "learned-v1.json"


def test_version_1_opens_whole():
    stored = json.loads(VERSION_1.read_text())
    read = json.loads(json.dumps(asdict(learned_format.parse(VERSION_1.read_bytes()))))
    assert merged(read, stored) == read  # which may also have later keys, with their defaults


async def predictions(proxy):
    answer = await proxy.http.get("/admin/explain", params={"model": "sim", "tokens": "4000"})
    return [row["prediction"] for row in answer.json()["candidates"]]


async def test_speeds_and_what_is_cached_outlive_a_restart_and_no_text_is_stored(lab, equal_speeds):
    servers = [await lab.server(), await lab.server()]
    proxy = await lab.proxy(*servers, state="state")
    openings = [[user(f"{name} {words(300)}")] for name in ("secret", "private")]
    homes = [(await proxy.chat(opening)).backend for opening in openings * 2][2:]
    before = await predictions(proxy)
    await proxy.stop()
    assert b"secret" not in (lab.folder / "state/learned.json").read_bytes()
    proxy = await lab.proxy(*servers, state="state")
    assert await predictions(proxy) == before != [None, None]
    later = [[*opening, assistant("Paris."), user("Go on.")] for opening in reversed(openings)]
    assert [(await proxy.chat(each)).backend for each in later] == homes[::-1] == ["b", "a"]


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_a_stopped_servers_window_and_size_hold_until_its_model_is_replaced(box, is_replaced):
    model = box.lab.folder / "model.gguf"
    model.write_text("one")
    backends = {"a": box.backend("a", 20, "--note", str(model), vram="10GiB")}
    proxy = await box.proxy(backends, state="state")
    await proxy.chat(model="a")
    await until(lambda: proxy.backend().lifecycle.measurements.vram)
    await proxy.stop()
    if is_replaced:
        model.write_text("another")
    for card in ("card1", "card3"):
        box.sysfs.hold(card, 1, 8 << 30)
    proxy = await box.proxy(backends, state="state")
    assert (await proxy.models())["a"].get("context_length") == (None if is_replaced else 32768)
    problem = (await proxy.chat(model="a")).error["message"]
    assert ("out of memory" if is_replaced else "it needs 20.0 GiB") in problem


def damaged(change):
    stored = json.loads(VERSION_1.read_text())
    change(stored)
    return json.dumps(stored).encode()


@pytest.mark.parametrize(
    "content",
    [
        VERSION_1.read_bytes()[:300],
        b"\0" * 100,
        b"[]",
        damaged(lambda stored: stored["models"]["sim"].update(rates=[0] * 6)),
        damaged(lambda stored: stored["models"]["sim"].update(any_output=float("nan"))),
    ],
    ids=["cut", "zeros", "a list", "no speed", "not a number"],
)
async def test_a_damaged_file_is_a_warning_and_is_replaced(lab, content, caplog):
    (file := lab.folder / "learned.json").write_bytes(content)
    _, proxy = await lab.pair(config={"state": "."})
    assert (await proxy.chat()).status == 200
    await proxy.stop()
    assert "learned.json is damaged" in caplog.text
    assert learned_format.parse(file.read_bytes()).backends.keys() == {"a"}


async def test_a_later_releases_file_is_left_alone(lab, caplog):
    (file := lab.folder / "learned.json").write_text('{"version": 2}')
    _, proxy = await lab.pair(config={"state": "."})
    assert (await proxy.chat()).status == 200
    await proxy.stop()
    assert (file.read_text(), "from a later release" in caplog.text) == ('{"version": 2}', True)


async def test_a_folder_that_cannot_be_made_is_one_warning(lab, caplog):
    (lab.folder / "file").touch()
    _, proxy = await lab.pair(config={"state": "file/state"})
    assert (await proxy.chat()).status == 200
    await proxy.stop()
    assert caplog.text.count("cannot be used (Not a directory)") == 1


@pytest.mark.parametrize(("setting", "folders"), [("", 2), ("state: off", 0)])
async def test_by_default_each_config_file_has_a_folder_of_its_own(lab, setting, folders):
    server, home = await lab.server(), lab.folder / "home"
    for name in ("one", "two"):
        (folder := lab.folder / name).mkdir()
        (folder / "routes.yaml").write_text(f"backends: {{a: '{server.url}'}}\n{setting}")
        async with serving(folder, env={"XDG_STATE_HOME": str(home)}) as (program, url):
            assert (await (await lab.client(url)).chat()).status == 200
            program.process.send_signal(signal.SIGTERM)
            assert await program.exit_status() == 0
    assert len(list(home.glob("turnout/routes-*/learned.json"))) == folders
