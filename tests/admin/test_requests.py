import asyncio
import json
import subprocess

import anthropic
import pytest
from starlette.responses import JSONResponse

from proxy.config.keys import digest
from proxy.config.repair_names import DESCRIPTIONS, Repair
from proxy.engines.failures import Cause
from proxy.simulator.model import Script
from proxy.telemetry.timeline import FAILURES
from tests.support.client import CHAT, bearer, user, words
from tests.support.processes import turnout
from tests.support.waiting import until

ONLY_THINKS = Script("Let me see.", "", pressed_answer="Yes.")


async def listed(proxy, **query):
    return (await proxy.http.get("/admin/requests", params=query)).json()["requests"]


async def looked_up(proxy, reply, headers=None):
    path = f"/admin/requests/{reply.headers['x-request-id']}"
    return (await proxy.http.get(path, headers=headers)).json()


async def command(proxy, *arguments):
    return await asyncio.to_thread(turnout, "requests", *arguments, "--url", proxy.url)


async def test_the_story_tells_of_the_wait_the_fallback_the_failure_and_the_rescue(lab):
    gone, dying = await lab.server(), await lab.server(script=Script(die_at=0))
    server = await lab.server(script=Script("Hm. Well.", "", "Yes.", [], 0.02, 0), slots=1)
    spare = {"backends": ["b", "c"], "strategy": "ordered"}
    models = {"sim": {"backends": ["a"], "fallback": "spare"}, "spare": spare, "own": "c"}
    await gone.stop()
    proxy = await lab.proxy(gone, dying, server, models=models)
    first = asyncio.create_task(proxy.chat(model="own"))
    await until(lambda: server.active)
    second = asyncio.create_task(proxy.chat(stream=True))

    async def has_waited():
        found = await listed(proxy, outcome="running", model="sim")
        return found and "waiting" in found[0] and found[0]["seconds"] > 0.5 and found[0]

    waiting = await until(has_waited)
    assert waiting["waiting"]["c"] == "all 1 of its slots are busy"
    assert waiting["waiting_seconds"] > 0
    server.gate.set()
    await first
    request = await looked_up(proxy, await second)
    kinds = [span["kind"] for span in request["timeline"]]
    assert kinds[kinds.index("failure") :][:4] == ["failure", "wait", "prompt", "thinking"]
    assert request["timeline"][-1]["text"].startswith("Asking again for the answer: c writes")
    printed = (await command(proxy, request["id"])).stdout
    for told in (
        "sim -> spare",
        "for a slot",
        "only reasoning",
        "finished by itself",
        "tried again",
    ):
        assert told in printed
    assert "only backend" not in printed


async def test_a_slow_upload_is_part_of_the_story(lab):
    _, proxy = await lab.pair()

    async def has_been_arriving():
        return [each for each in await listed(proxy) if each["seconds"] > 0.1]

    async def slowly():
        yield b" "
        await until(has_been_arriving)
        yield json.dumps(proxy.body()).encode()

    first = (await looked_up(proxy, await proxy.http.post(CHAT, content=slowly())))["timeline"][0]
    assert first["kind"] == "arrival" and first["ended"] > 0.1


async def test_requests_are_filtered_and_found_alike_in_memory_and_after_a_restart(lab):
    config = {"clients": {"ann": "hers", "bo": "his"}, "state": "state"}
    server, proxy = await lab.pair(config=config, window=500)
    replies = [await proxy.chat(headers=bearer(key)) for key in ("hers", "his")]
    replies.append(await proxy.chat(words(600), bearer("his")))
    ann, bo, failed = (reply.headers["x-request-id"] for reply in replies)
    before = await looked_up(proxy, replies[0])
    for _ in range(2):
        for query, wanted in (
            ({}, [failed, bo, ann]),
            ({"client": "bo", "outcome": "ok"}, [bo]),
            ({"failed": "true"}, [failed]),
            ({"model": "other"}, []),
            ({"limit": 1, "model": "sim"}, [failed]),
            ({"after": before["ended"]}, [failed, bo]),
        ):
            assert [each["id"] for each in await listed(proxy, **query)] == wanted
        assert await looked_up(proxy, replies[0]) == before
        assert (await proxy.http.get(f"/admin/requests/{ann}?began={before['began']}")).is_success
        await proxy.stop()
        proxy = await lab.proxy(server, **config)
    assert "overflow" in (await command(proxy, "--failed")).stdout
    assert "context_length_exceeded" in (await command(proxy, failed)).stdout
    assert "no request with the id `..`" in (await command(proxy, "..")).stderr
    assert "did you mean `timeout`" in (await command(proxy, "--outcome", "timout")).stderr


async def test_none_is_lost_or_doubled_where_memory_ends_and_the_disk_begins(lab):
    _, proxy = await lab.pair(config={"state": "state"})
    ids = [(await proxy.chat()).headers["x-request-id"] for _ in range(230)]
    assert [each["id"] for each in await listed(proxy, limit=1000)] == ids[::-1]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_running_and_a_waiting_request_are_cancelled_and_their_callers_told(lab, stream):
    server, proxy = await lab.pair(script=Script(answer=words(9), pause_at=3), slots=1)
    asking = [asyncio.create_task(proxy.chat("", {"x-request-id": "1"}, stream=stream))]
    await until(lambda: server.active)
    asking.append(asyncio.create_task(proxy.chat("", {"x-request-id": "1"}, stream=stream)))
    await proxy.until_queued(1)
    assert (await proxy.http.post("/admin/requests/1/cancel")).status_code == 409
    await proxy.http.post(f"/admin/requests/1/cancel?began={(await listed(proxy))[0]['began']}")
    assert (await asking[1]).error["code"] == "cancelled_by_operator"
    assert not asking[0].done()
    assert (await command(proxy, "1", "--cancel")).returncode == 0
    assert (await asking[0]).error["code"] == "cancelled_by_operator"
    await until(lambda: not server.active)
    assert await proxy.metric("requests_total", outcome="cancelled") == 2
    assert "ended already" in (await command(proxy, "1", "--cancel")).stderr


@pytest.mark.parametrize(
    "path", [CHAT, "/v1/messages", "/v1/responses", "/api/chat", "/completion", "/api/show", "/no"]
)
@pytest.mark.parametrize("model", ["sim", "unknown"])
async def test_every_error_carries_its_id_even_in_a_stream(lab, path, model):
    _, proxy = await lab.pair("sglang", Script(answer=words(9), die_at=3), model={"resume": False})
    body = {"messages": [user("Hi")], "input": "Hi", "max_tokens": 50, "stream": True}
    reply = await proxy.post(path, body | {"model": model if path != "/api/show" else "unknown"})
    assert f'"request_id":"{reply.headers["x-request-id"]}"' in reply.response.text


async def test_anthropics_sdk_has_the_id(lab):
    _, proxy = await lab.pair()
    asked = {"messages": [user("Hi")], "max_tokens": 9}
    message = await proxy.anthropic().messages.create(model="sim", **asked)
    with pytest.raises(anthropic.NotFoundError) as refusal:
        await proxy.anthropic().messages.create(model="other", **asked)
    ids = [refusal.value.request_id, message._request_id]
    assert [each["id"] for each in await listed(proxy)] == ids


async def test_a_capture_has_every_body_and_no_key_and_its_curl_repeats_it(lab):
    server = await lab.server(script=ONLY_THINKS, api_key="upstream-key")
    keys = {"admin_key": "boss", "viewer_key": "eye", "clients": {"ann": digest("her-long-key")}}
    backends = {"a": {"url": server, "api_key": "upstream-key"}}
    proxy = await lab.proxy(backends=backends, capture="errors", **keys)
    prompt = "It's $(touch x) `x` K=her-long-key,\nher-long-key. upstream-key" + "." * 150_000
    server.window = 10**6
    await until(lambda: proxy.fleet.catalog.models["sim"].cap == 10**6)
    reply = await proxy.chat(prompt, bearer("her-long-key"), stream=True)
    capture = (await looked_up(proxy, reply, bearer("boss")))["capture"]
    assert "long-key" not in str(capture) and "upstream-key" not in str(capture)
    assert capture["reply"] == reply.response.text
    assert [("Yes" in each["received"]) for each in capture["attempts"]] == [False, True]
    assert [json.loads(each["sent"]) for each in capture["attempts"]][1]["stream"]
    assert (await looked_up(proxy, reply, bearer("eye")))["capture"] is None

    variables = {"PATH": "/usr/bin:/bin", "TURNOUT_KEY": "her-long-key"}
    options = {"input": capture["curl"], "text": True, "cwd": lab.folder, "env": variables}
    assert "Yes" in await asyncio.to_thread(subprocess.check_output, ["sh"], **options)
    hidden = prompt.replace("her-long-key", "[key]").replace("upstream-key", "[key]")
    assert server.requests[2].body["messages"] == [user(hidden)]


async def test_captures_are_bounded_and_go_when_capture_is_turned_off(lab):
    config = {"capture": "errors", "limits": {"captures": "3MiB"}}
    _, proxy = await lab.pair(config=config)
    assert (await looked_up(proxy, await proxy.chat()))["capture"] is None
    replies = [await proxy.chat("x" * 2_000_000 + "the end", model="other") for _ in range(3)]
    first, *_, last = [(await looked_up(proxy, reply))["capture"] for reply in replies]
    assert (first, last["curl"]) == (None, None)
    assert "bytes are left out" in last["request"] and "the end" in last["request"]
    await proxy.save(capture=False)
    assert (await looked_up(proxy, replies[-1]))["capture"] is None


async def test_the_playground_takes_only_the_admins_key_from_any_host(lab):
    keys = {"admin_key": "boss", "viewer_key": "eye", "clients": {"ann": "hers"}}
    _, proxy = await lab.pair(config=keys)
    host = {"host": "gpu.example.org", "origin": "https://gpu.example.org"}
    asking = (
        proxy.post("/admin/playground", proxy.body(), host | bearer(k))
        for k in ("boss", "eye", "hers")
    )
    assert [reply.status for reply in await asyncio.gather(*asking)] == [200, 403, 401]
    assert await proxy.metric("requests_total", client="(playground)") == 1


@pytest.mark.parametrize("status", [400, 429, 500])
async def test_a_backend_that_failed_is_told_of_in_words_and_was_not_passed_over(lab, status):
    server, proxy = await lab.pair("vllm")
    server.next_replies += [JSONResponse({"error": {"message": "no"}}, status)] * 6
    request = await looked_up(proxy, await proxy.chat())
    assert "a is the only backend of sim." in request["notes"]
    assert not [note for note in request["notes"] if "passed over" in note]
    assert request["timeline"][-1]["text"].startswith("a failed: it ")


def test_every_cause_of_a_failure_and_every_repair_has_its_words():
    assert FAILURES.keys() >= set(Cause) and DESCRIPTIONS.keys() == set(Repair)
