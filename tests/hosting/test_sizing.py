"""Servers whose size is estimated, measured or unknown."""

import asyncio
import math
import os

import pytest

from tests.support.cards import GIB
from tests.support.client import words
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def quick(box, monkeypatch):
    box.install_llama_server(monkeypatch)


def unsized(box, name, gib, **settings):
    return box.backend(name, gib, on=(), gpus="left", **settings)


def llama(box, name, gib, flags="-c 8192", **settings):
    command = f"llama-server -m {box.model(name, gib)} {flags} --port {{port}}"
    return {"command": command, "place_on": "left", **settings}


def one_card(box):
    return {"path": str(box.lab.folder / "models"), "place_on": "left"}


async def answers(proxy, *names):
    replies = [await proxy.chat(model=name) for name in names]
    assert [r.content if r.status == 200 else r.error for r in replies] == [
        f"I am {n}" for n in names
    ]


async def test_a_server_of_unknown_size_gets_a_cleared_card_and_then_shares_it_if_it_can(box):
    sizes = {"a": 12, "b": 11.5, "big": 18}
    backends = {name: unsized(box, name, gib) for name, gib in sizes.items()}
    proxy = await box.proxy(backends, state="state")
    await answers(proxy, "a", "b", "a", "b", "a")
    assert ([name for name, _ in box.placements], box.used("card1")) == (["a", "b", "a"], 23.5)
    await proxy.stop()
    proxy = await box.proxy(backends, state="state")
    await answers(proxy, "a", "b")
    assert await proxy.metric("backend_evictions_total") == 0
    await answers(proxy, "big")
    assert await proxy.metric("backend_starts_total", result="failed") == 0


@pytest.mark.parametrize(("gib", "starts"), [(4, "ab"), (18, "abb")])
async def test_it_waits_for_a_busy_neighbour_only_once_it_has_run_out_of_memory(box, gib, starts):
    proxy = await box.proxy({"a": unsized(box, "a", 18), "b": unsized(box, "b", gib)})
    paused = box.flag("a.paused")
    first = asyncio.create_task(proxy.chat(model="a", stream=True))
    await until(lambda: proxy.backend("a").in_flight)
    second = asyncio.create_task(proxy.chat(model="b"))
    await until(lambda: second.done() or proxy.backend("b").lifecycle.start_failure)
    paused.unlink()
    assert [(await first).content, (await second).content] == ["I am a", "I am b"]
    assert "".join(name for name, _ in box.placements) == starts


async def test_estimates_let_two_share_and_what_is_measured_then_wins(box):
    backends = {"a": llama(box, "a", 8), "b": llama(box, "b", 20, "-c 8192 --gib 5")}
    backends["c"] = llama(box, "c", 6, vram="auto")
    proxy = await box.proxy(backends)
    await answers(proxy, "a", "c")
    assert await proxy.metric("backend_evictions_total") == 0
    await answers(proxy, "b", "a", "c", "b")
    assert [name for name, _ in box.placements] == ["a", "c", "b", "a", "c"]


async def test_an_estimate_that_no_card_holds_gets_all_there_is_but_the_reserve(box):
    backends = {"small": llama(box, "small", 2), "huge": llama(box, "huge", 40)}
    proxy = await box.proxy(backends, left={"reserve": "2GiB", "margin": "512MiB"})
    await answers(proxy, "small", "huge")
    assert (box.starts[-1]["gib"], proxy.backend("huge").lifecycle.measurements.vram) == (21.5, 0)


@pytest.mark.parametrize(("margin", "status"), [("1GiB", 503), ("256MiB", 200)])
async def test_the_margin_can_be_set(box, margin, status):
    proxy = await box.proxy({"sim": box.backend("sim", 23.5, on=["left"])}, left={"margin": margin})
    assert (await proxy.chat()).status == status


async def test_a_server_that_has_let_go_of_its_model_is_not_evicted_for_no_gain(box):
    backends = {"a": box.backend("a", 12, on=["left"]), "b": box.backend("b", 18, on=["left"])}
    proxy = await box.proxy(backends)
    await answers(proxy, "a")
    box.flag("a.dozes")
    await until(lambda: not proxy.backend("a").facts_of("sim").loaded)
    box.sysfs.hold("card1", os.getpid(), 10 * GIB)
    assert (await proxy.chat(model="b")).status == 503
    assert await proxy.metric("backend_evictions_total") == 0


async def test_a_folder_gives_each_model_the_largest_window_that_fits(box):
    box.model("small", 4), box.model("large", 17), box.model("vast", 34)
    box.sysfs.hold("card3", os.getpid(), 2 * GIB)
    proxy = await box.proxy({}, folders=str(box.lab.folder / "models"))
    windows = {name: entry["context_length"] for name, entry in (await proxy.models()).items()}
    assert windows == {"small": 131072, "large": 40960, "vast": 69632}
    await answers(proxy, "large", "vast")
    assert [(start["context"], *start["cards"]) for start in box.starts] == [
        (40960, "card1"),
        (69632, "card1", "card3"),
    ]
    assert [round(each["gib"], 1) for each in box.starts] == [22.3, 21.0]


async def test_its_window_shrinks_beside_another_program_unless_a_prompt_needs_it(box):
    box.model("m", 12)
    proxy = await box.proxy({}, folders=one_card(box))
    await answers(proxy, "m")
    await proxy.http.post("/admin/unload")
    box.sysfs.hold("card1", os.getpid(), 8 * GIB)
    assert (await proxy.chat(words(30_000), model="m")).content == "I am m"
    await proxy.http.post("/admin/unload")
    await answers(proxy, "m")
    first, second, third = (start["context"] for start in box.starts)
    assert 16384 <= third < 30_000 < second < first == 81920


async def test_a_shorter_window_on_a_free_card_is_better_than_an_eviction(box):
    box.model("a", 17), box.model("b", 17)
    box.sysfs.hold("card3", os.getpid(), 2 * GIB)
    proxy = await box.proxy({}, folders=str(box.lab.folder / "models"))
    await answers(proxy, *"abab")
    assert [(s["context"], *s["cards"]) for s in box.starts] == [(40960, "card1"), (24576, "card3")]
    assert (await proxy.models())["b"]["context_length"] >= 40960


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_that_outgrows_the_window_gets_a_longer_one(box, stream):
    box.model("m", 12)
    box.sysfs.hold("card1", os.getpid(), 8 * GIB)
    proxy = await box.proxy({}, folders=one_card(box))
    await answers(proxy, "m")
    box.sysfs.hold("card1", os.getpid(), -8 * GIB)

    async def offers_more():
        return (await proxy.models())["m"]["context_length"] > 80_000

    await until(offers_more)
    assert (await proxy.chat(words(9_000), model="m")).content == "I am m"
    paused = box.flag("m.paused")
    running = asyncio.create_task(proxy.chat(model="m", stream=True, max_tokens=50))
    await until(lambda: proxy.backend("m").in_flight)
    longer = [proxy.chat(words(n), model="m", stream=stream) for n in (15_000, 30_000)]
    longer = asyncio.gather(*longer)
    await proxy.until_queued(2)
    paused.unlink()
    assert [each.content for each in (await running, *await longer)] == ["I am m"] * 3
    assert [start["context"] // 10_000 for start in box.starts] == [1, 8]
    assert await proxy.metric("backend_stops_total", reason="window") == 1
    assert (await proxy.chat(words(90_000), model="m")).error["code"] == "context_length_exceeded"


async def test_a_server_is_not_started_again_for_a_request_that_has_left(box):
    proxy = await box.proxy({"m": llama(box, "m", 12, "-c {context}")})
    await answers(proxy, "m")
    await until(lambda: proxy.backend("m").lifecycle.measurements.vram)
    await proxy.http.post("/admin/unload")
    box.sysfs.hold("card1", os.getpid(), 8 * GIB)
    await answers(proxy, "m")
    nearly_full = words(box.starts[1]["context"] - 3000)
    assert (await proxy.chat(nearly_full, model="m")).status == 200
    paused = box.flag("m.paused")
    running = asyncio.create_task(proxy.chat(model="m", stream=True, max_tokens=50))
    await until(lambda: proxy.backend("m").in_flight)
    longer = asyncio.create_task(proxy.chat(words(40_000), model="m"))
    await until(lambda: proxy.backend("m").lifecycle.closed_since < math.inf)
    longer.cancel()
    await until(lambda: proxy.backend("m").lifecycle.closed_since == math.inf)
    paused.unlink()
    await running
    await answers(proxy, "m")
    assert len(box.starts) == 2


async def test_a_chat_model_and_an_embedding_model_settle_on_one_card(box):
    box.model("a", 8), box.model("bge", 0.6, architecture="bert", shape={"context_length": 512})
    proxy = await box.proxy({}, folders=one_card(box))
    for _ in range(3):
        await answers(proxy, "a")
        assert (await proxy.post("/v1/embeddings", {"model": "bge", "input": "a"})).status == 200
    assert [name for name, _ in box.placements] == ["a", "bge", "a"]


async def test_a_changed_command_keeps_its_window_for_a_request_that_was_waiting(box):
    box.model("m", 0.1)
    folder = {"path": str(box.lab.folder / "models")}
    proxy, paused = await box.proxy_with(cards=False, folders=folder), box.flag("m.paused")
    running = asyncio.create_task(proxy.chat(model="m", stream=True))
    await until(lambda: proxy.backend("m").in_flight)
    await proxy.save(folders=folder | {"command": "llama-server --note new"})
    waiting = asyncio.create_task(proxy.chat(model="m"))
    await proxy.until_queued(1)
    paused.unlink()
    assert [(await running).status, (await waiting).status] == [200, 200]
    assert box.starts[1]["context"] == box.starts[0]["context"]


async def test_a_model_for_two_cards_makes_do_while_one_is_disabled(box):
    box.model("m", 26)
    proxy = await box.proxy({}, right={"enabled": False}, folders=str(box.lab.folder / "models"))
    await answers(proxy, "m")
    assert box.placements == [("m", "card1")]


async def test_what_a_server_shrank_to_is_not_taken_for_its_size(box):
    backends = {"m": llama(box, "m", 17, "-c 8192 -ot x=CPU"), "n": llama(box, "n", 15)}
    box.sysfs.hold("card1", os.getpid(), 18 * GIB)
    proxy = await box.proxy(backends)
    await answers(proxy, "m")
    await proxy.http.post("/admin/unload")
    box.sysfs.hold("card1", os.getpid(), -18 * GIB)
    await answers(proxy, "n", "m")
    assert [round(start["gib"]) for start in box.starts] == [5, 16, 18]


async def test_a_stretched_window_is_not_cut_to_the_trained_one(box):
    model = box.model("m", 2, shape={"context_length": 32768})
    command = f"llama-server -m {model} -c 131072 --port {{port}}"
    backends = {"plain": {"command": command}, "yarn": {"command": f"{command} --rope-scale 4"}}
    listed = await (await box.proxy(backends)).models()
    assert [each["context_length"] for each in listed.values()] == [32768, 131072]


async def test_ordered_does_not_go_back_to_a_backend_that_would_be_squeezed(box):
    box.sysfs.hold("card1", os.getpid(), 20 * GIB)
    backends = {"a": llama(box, "a", 17), "b": llama(box, "b", 17, place_on="right")}
    proxy = await box.proxy(backends, models={"m": {"backends": ["a", "b"], "strategy": "ordered"}})
    first = await proxy.chat(model="m")
    await box.pass_time(2)
    assert [first.backend, (await proxy.chat(model="m")).backend] == ["b", "b"]


async def test_files_come_and_go_and_each_kind_gets_its_flags(box):
    box.model("chat", 1)
    proxy = await box.proxy({}, folders={"path": str(box.lab.folder / "models"), "context": "8K"})
    path = box.model("{port} bge", 0.5, architecture="bert", shape={"context_length": 512})

    async def is_listed():
        return "{port} bge" in await proxy.models()

    await until(is_listed)
    assert (await proxy.post("/v1/embeddings", {"model": "{port} bge", "input": "a"})).status == 200
    assert box.starts[0]["arguments"][:-1] == [
        *("--jinja", "-m", str(path), "-b", "512", "-ub", "512", "--pooling", "mean"),
        *("-c", "512", "--embeddings", "--port"),
    ]
    path.unlink()
    await until(lambda: box.used("card1") + box.used("card3") == 0)
    assert {n: e["context_length"] for n, e in (await proxy.models()).items()} == {"chat": 8192}


async def test_a_file_that_is_downloaded_again_is_loaded_again_and_keeps_its_name(box):
    first, _ = box.model("ann/repo/m", 1), box.model("bo/repo/m", 2)
    config = {"folders": str(box.lab.folder / "models"), "state": "state"}
    proxy = await box.proxy({}, **config)
    await answers(proxy, "m")
    box.model(".new", 1).replace(first)
    await proxy.until_metric("backend_stops_total", 1, reason="config")
    await proxy.stop()
    proxy = await box.proxy({}, **config)
    await answers(proxy, "m")
    assert (list(await proxy.models()), str(first) in box.starts[1]["arguments"]) == (
        ["m", "bo/m"],
        True,
    )


async def test_with_no_cards_a_folders_chat_models_take_turns(box):
    box.model("a", 0.1), box.model("b", 0.1)
    proxy = await box.proxy_with(cards=False, folders=str(box.lab.folder / "models"))
    await answers(proxy, "a", "b")
    assert (box.placements, proxy.backend("a").phase) == ([("a",), ("b",)], "stopped")


async def test_a_missing_llama_server_gets_the_way_to_install_it(box, caplog):
    box.model("m", 1)
    (box.lab.folder / "bin/llama-server").unlink()
    proxy = await box.proxy({}, folders=str(box.lab.folder / "models"))
    assert "is not a program on its PATH. Install it with" in caplog.text
    assert "brew install llama.cpp" in (await proxy.chat(model="m")).error["message"]
