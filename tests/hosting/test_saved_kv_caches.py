import re
import stat

import pytest

from tests.support.waiting import until


def saving(box, name, *flags):
    return box.backend(name, 15, "--cache", "{cache}", *flags, on=["left"])


def slot_files(box):
    return list((box.lab.folder / "state").glob("caches/*/*"))


def restored(caplog):
    return re.findall(r"restored (\d+) cached tokens to backend (\w+)", caplog.text)


async def ask(proxy, names):
    for name in names:
        assert (await proxy.chat(model=name)).content == f"I am {name}"


async def test_slots_outlive_a_swap_and_a_restart_and_only_their_owner_reads_them(box, caplog):
    backends = {name: saving(box, name) for name in "ab"}
    proxy = await box.proxy(backends, state="state")
    await ask(proxy, "aaab")
    (file,) = slot_files(box)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (file, *file.parents[:3])]
    assert modes == [0o600, 0o700, 0o700, 0o700]
    await ask(proxy, "aa")
    await proxy.stop()
    await ask(await box.proxy(backends, state="state"), "ab")
    assert restored(caplog) == [("3", "a"), ("2", "a"), ("1", "b")]


@pytest.mark.parametrize("change", ["nothing", "flags", "variables", "model"])
async def test_they_never_go_into_another_model_or_settings(box, change, caplog):
    model = box.lab.folder / "model.gguf"
    model.write_text("one")
    backend = saving(box, "a", "--note", str(model))
    proxy = await box.proxy({"a": backend}, state="state")
    await ask(proxy, "a")
    await proxy.save(backends={"a": backend | {"enabled": False}})
    await until(lambda: proxy.backend().phase == "stopped")
    assert slot_files(box)
    if change == "model":
        model.write_text("another")
    changes = {
        "flags": {"command": [*backend["command"], "--gib", "14"]},
        "variables": {"env": {"EXTRA": "1"}},
    }
    await proxy.save(backends={"a": backend | changes.get(change, {})})
    await ask(proxy, "a")
    assert bool(restored(caplog)) == (change == "nothing")
    assert slot_files(box) == []


async def test_the_oldest_go_when_the_disk_limit_is_reached(box, caplog):
    backends = {name: saving(box, name) for name in "abc"}
    proxy = await box.proxy(backends, state="state", limits={"cache_disk": "3500B"})
    await ask(proxy, "aabbbcccc")
    await proxy.stop()
    assert [file.stat().st_size for file in slot_files(box)] == [3020]
    assert "a slot of backend c is larger than `limits.cache_disk`" in caplog.text


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("save", "not saved: no space"), ("restore", "not restored: no space"), ("crash", "not rest")],
)
async def test_a_failure_costs_only_the_cache(box, fault, warning, caplog):
    backends = {
        "a": saving(box, "a", "--slots-fail", fault),
        "b": box.backend("b", 15, on=["left"]),
    }
    await ask(await box.proxy(backends, state="state"), "aba")
    assert f"the cache of backend a was {warning}" in caplog.text
    assert slot_files(box) == []


@pytest.mark.parametrize("state", ["off", "a-file"])
async def test_without_a_state_folder_the_server_still_starts(box, state, caplog):
    (box.lab.folder / "a-file").touch()
    await ask(await box.proxy({"a": saving(box, "a")}, state=state), "a")
    assert "the cache of backend a is not kept" in caplog.text


async def test_a_server_that_cannot_save_is_asked_once(box, caplog):
    backends = {"a": saving(box, "a", "--slots-fail", "never"), "b": saving(box, "b")}
    await ask(await box.proxy(backends, state="state"), "abab")
    assert caplog.text.count("not supported by multimodal") == 1
