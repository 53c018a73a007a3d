import asyncio

import pytest

from proxy.simulator.model import Script
from tests.support.client import CHAT, words
from tests.support.waiting import until
from tests.support.wire import failing

ADMIN_ROUTES = [
    *(("GET", "/admin/status"), ("POST", "/admin/reload")),
    *(("POST", "/admin/backends/a/disable"), ("POST", "/admin/backends/a/enable")),
]


async def status_of(proxy, **headers):
    return (await proxy.http.get("/admin/status", headers=headers)).json()


@pytest.mark.parametrize(("method", "path"), ADMIN_ROUTES)
async def test_a_web_page_cannot_steer_even_if_it_may_use_the_models(lab, method, path):
    _, proxy = await lab.pair(config={"cors_origins": "*"})
    response = await proxy.http.request(method, path, headers={"origin": "http://page.example"})
    assert (response.status_code, proxy.backend().enabled) == (403, True)
    assert "access-control-allow-origin" not in response.headers


async def test_cors_origins_apply_on_reload_and_to_errors_too(lab):
    _, proxy = await lab.pair()
    page, allowed = {"origin": "https://chat.example"}, "access-control-allow-origin"
    assert allowed not in (await proxy.chat(headers=page)).headers
    await proxy.save(cors_origins=["https://Chat.example:443/"])
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    assert (await proxy.http.options(CHAT, headers=page | asks)).status_code == 200
    for fields in ({"stream": True}, {"model": "nope"}):
        assert (await proxy.chat(headers=page, **fields)).headers[allowed] == page["origin"]
    assert allowed not in (await proxy.chat(headers={"origin": "https://other.example"})).headers


async def test_metrics_can_be_put_behind_the_admin_key(lab):
    _, proxy = await lab.pair(config={"admin_key": "boss", "public_metrics": False})
    paths = ("/metrics", "/health", "/ready", "/ui")
    assert [(await proxy.http.get(path)).status_code for path in paths] == [401, 200, 200, 200]
    assert (await proxy.http.get("/metrics", headers={"x-api-key": "boss"})).status_code == 200


async def test_status_tells_why_and_what_changed_but_no_key_or_prompt(lab):
    a = await lab.server(api_key="secret-of-a")
    b = await lab.server(script=Script("hm", "", pressed_answer="Yes."), window=1000)
    backends = {
        "a": {"url": a, "api_key": "secret-of-a"},
        "b": b.url.replace("//", "//me:secret-of-b@"),
        "c": {"command": "run --key secret-of-c {port}", "enabled": False},
    }
    keys = {"clients": {"me": "secret-of-client"}, "admin_key": "secret-of-admin"}
    proxy = await lab.proxy(backends=backends, model={"strategy": "ordered"}, **keys)
    a.next_replies.append(failing(500, "secret-of-a choked on a secret question"))
    await proxy.chat("a secret question", {"x-api-key": "secret-of-client"}, max_tokens=5000)

    status = await status_of(proxy, authorization="Bearer secret-of-admin")

    (request,) = status["recent"]
    assert request["passed_over"] == {"a": "it failed this request", "c": "disabled"}
    assert (request["backend"], request["client"], request["empty_reply"]) == (
        "b",
        "me",
        "follow_up",
    )
    assert request["clamped_to"] < 1000
    assert "secret" not in str(status) + (await proxy.http.get("/metrics")).text


async def test_status_shows_the_queue_the_speed_and_a_backend_that_drains(lab):
    _, proxy = await lab.pair(script=Script(answer=words(50), pause_at=40), slots=1)
    async with proxy.open_stream():
        waiting = asyncio.create_task(proxy.chat())
        await proxy.until_queued(1)
        await proxy.until_metric("completion_tokens_total", 40)
        status = await status_of(proxy)
        assert status["queue"][0]["reasons"] == {"a": "all 1 of its slots are busy"}
        assert 0 < status["backends"][0]["tokens_per_second"] <= 40
        assert await proxy.metric("client_queue_depth", client="anonymous") == 1
        assert (await proxy.http.post("/admin/backends/a/disable")).json()["in_flight"] == 1
        assert (await waiting).status == 503
        assert (await status_of(proxy))["backends"][0]["state"] == "draining"
    await until(lambda: not proxy.backend().in_flight)
    assert (await status_of(proxy))["backends"][0]["state"] == "disabled"


@pytest.mark.parametrize(
    ("name", "spoil", "status", "words"),
    [
        ("aa", lambda path: None, 404, "no backend is named `aa`"),
        ("a", lambda path: path.chmod(0o444), 409, "it is read-only"),
        ("a", lambda path: path.write_text("backends: {a: {urll: x}}"), 409, "did you mean `url`"),
    ],
)
async def test_a_toggle_that_cannot_be_done_changes_nothing(lab, name, spoil, status, words):
    _, proxy = await lab.pair()
    spoil(proxy.path)
    before = proxy.path.read_bytes()
    response = await proxy.http.post(f"/admin/backends/{name}/disable")
    assert (response.status_code, proxy.path.read_bytes()) == (status, before)
    assert words in response.text
    assert proxy.backend().enabled
