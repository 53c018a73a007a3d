"""A client learns nothing of another's prompt from what an engine says it had cached."""

import json

import pytest

from tests.support.client import assistant, bearer, user, words
from tests.support.wire import as_json, frame, raw

TEAM = {"clients": {"ann": "hers", "bo": "his"}}
SECRET = f"The code is blue.{words(200)}"
ROUTES = {
    "/v1/chat/completions": {"messages": [user(SECRET)], "stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": SECRET, "stream_options": {"include_usage": True}},
    "/v1/messages": {"messages": [user(SECRET)], "max_tokens": 9},
    "/v1/responses": {"input": SECRET},
}


def cached_in(text):
    names = ("cached_tokens", "cache_read_input_tokens", "cache_n")
    found = [0]

    def note(fields):
        found.extend(fields[name] or 0 for name in names if name in fields)
        return fields

    for line in text.splitlines():
        if (line := line.removeprefix("data: ")).startswith("{"):
            json.loads(line, object_hook=note)
    return max(found)


async def told(proxy, key, path="/v1/chat/completions", **fields):
    reply = await proxy.post(path, {"model": "sim", **ROUTES[path], **fields}, bearer(key))
    assert reply.status == 200, reply.error
    return cached_in(reply.response.text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
async def test_a_client_is_told_only_of_what_it_has_cached_itself(lab, path, stream):
    _, proxy = await lab.pair(config=TEAM, keeps_last_prompt=True)
    seen = [await told(proxy, key, path, stream=stream) for key in ("hers", "his", "his")]
    assert (seen[:2], seen[2] > 200) == ([0, 0], True)


async def test_a_guess_that_goes_on_from_ones_own_prompt_is_not_confirmed(lab):
    _, proxy = await lab.pair(config=TEAM, keeps_last_prompt=True)
    opening = [user(SECRET)]
    await told(proxy, "his", messages=opening)
    await told(proxy, "hers", messages=[*opening, assistant("Yes."), user(f"blue{words(50)}")])
    right, wrong = [
        await told(proxy, "his", messages=[*opening, assistant("Yes."), user(f"{each}{words(50)}")])
        for each in ("blue", "green")
    ]
    assert right == wrong > 150


async def test_its_own_system_prompt_counts_and_the_operator_sees_all_that_was_cached(lab):
    _, proxy = await lab.pair(config=TEAM, keeps_last_prompt=True)
    system = {"role": "system", "content": words(900)}
    seen = [
        await told(proxy, key, messages=[system, user(question)])
        for key, question in (("hers", "Why?"), ("hers", "How?"), ("his", "When?"))
    ]
    assert (seen[0], 800 < seen[1] <= 905, seen[2]) == (0, True, 0)
    assert all(row["cached_tokens"] > 900 for row in (await proxy.usage())["rows"])


async def test_clients_that_share_a_cache_are_told_all(lab):
    clients = {key: {"api_key": key, "share_cache": key != "c"} for key in "abc"}
    _, proxy = await lab.pair(config={"clients": clients}, keeps_last_prompt=True)
    assert [await told(proxy, key) > 200 for key in "abc"] == [False, True, False]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
async def test_an_engine_that_can_keep_caches_apart_is_asked_to(lab, engine):
    server, proxy = await lab.pair(engine, config=TEAM)

    async def salt(key, **fields):
        await told(proxy, key, **fields)
        return server.requests[-1].body.get("cache_salt")

    hers = await salt("hers")
    assert await salt("hers") == hers
    assert len({None, hers, await salt("his"), await salt("his", cache_salt=hers)}) == 4
    await proxy.save(clients={"ann": "hers"})
    assert await salt("hers") is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cached", [{"cache_n": 43}, {}], ids=["recent", "older"])
async def test_llamacpps_other_figures_give_nothing_away(lab, stream, cached):
    server, proxy = await lab.pair(config=TEAM)
    timings = {**cached, "prompt_n": 1, "prompt_ms": 5, "prompt_per_second": 200}
    progress = {"total": 44, "cache": 43, "processed": 43}
    end = {"content": "", "stop": True, "tokens_evaluated": 44, "timings": timings}
    frames = frame({"content": "", "stop": False, "prompt_progress": progress}), frame(end)
    server.replaced_routes["/completion"] = raw(*frames) if stream else as_json(end)
    reply = await proxy.post("/completion", {"prompt": "x", "stream": stream}, bearer("his"))
    assert "43" not in reply.response.text
    shown = {"cache_n": 0, "prompt_n": 44, "prompt_ms": 5, "prompt_per_second": 8800}
    assert reply.chunks[-1]["timings"] == shown
