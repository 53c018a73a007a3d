import pytest

from tests.support.client import CHAT, bearer, user
from tests.support.waiting import until

ASKED = {"model": "sim", "messages": [user("Hi")], "stream": False}
BODIES = dict.fromkeys(("/api/chat", CHAT, "/v1/messages"), ASKED | {"max_tokens": 9})
BODIES |= {"/v1/completions": {"prompt": "Hi"}}
BODIES |= {path: {"input": "Hi"} for path in ("/v1/embeddings", "/v1/responses")}


def times_passed_on(server):
    return [each.body["keep_alive"] for each in server.side_requests if "keep_alive" in each.body]


@pytest.mark.parametrize("path", BODIES)
async def test_it_reaches_ollama_on_a_route_that_reads_it(lab, path):
    server, proxy = await lab.pair("ollama")
    for value in (-1, "-1s", "1h30m", 2.5, "0", None):
        assert (await proxy.post(path, BODIES[path] | {"keep_alive": value})).status == 200
    await until(lambda: times_passed_on(server) == [-1, -1, 5400, 2.5, 0])
    refusal = await proxy.post(path, BODIES[path] | {"keep_alive": "a while"})
    assert (refusal.status, "such as `5m`" in refusal.response.text) == (400, True)


async def test_no_client_unloads_a_model_that_another_has_just_used(lab):
    server, proxy = await lab.pair("ollama", config={"clients": {"ann": "hers", "bo": "his"}})
    await proxy.chat(headers=bearer("hers"))
    for value in (0, "5s", "1h"):
        reply = await proxy.post("/api/chat", ASKED | {"keep_alive": value}, bearer("his"))
        assert reply.status == 200
    refusal = await proxy.post("/api/generate", {"keep_alive": 0}, bearer("his"))
    assert (refusal.status, "another client" in refusal.error) == (409, True)
    await until(lambda: times_passed_on(server) == [3600])
