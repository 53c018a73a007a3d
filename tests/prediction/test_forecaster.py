import asyncio

import pytest
from starlette.responses import JSONResponse, Response

from proxy.simulator.model import Script
from tests.support.client import user, words
from tests.support.processes import turnout
from tests.support.waiting import until
from tests.support.wire import HANG, raw

HUGE = 10**400


async def test_explain_shows_each_part_and_the_error_is_exported(lab):
    proxy = await lab.proxy(await lab.server(), await lab.server())
    await proxy.chat()
    shown = await asyncio.to_thread(turnout, "explain", "sim", "--url", proxy.url)
    assert all(part in shown.stdout for part in ("WAIT", "PROMPT", "OUTPUT", "TOTAL", "~"))
    for _ in range(3):
        await proxy.chat()
    await proxy.until_metric("prediction_error_ratio_count", 3)
    answer = await proxy.http.get("/admin/explain", params={"model": "sim", "tokens": "20K"})
    for row in answer.json()["candidates"]:
        parts = [v for name, v in row["prediction"].items() if name.endswith("_seconds")]
        assert (len(parts), row["prediction"]["measured"]) == (5, True)
        assert sum(parts) == pytest.approx(row["prediction"]["seconds"], abs=0.003)


async def test_cached_tokens_are_also_read_from_llamacpps_timings(lab):
    server, proxy = await lab.pair()
    choice = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 300, "completion_tokens": 10}
    timings = {"cache_n": 290}
    server.next_replies.append(
        JSONResponse({"choices": [choice], "usage": usage, "timings": timings})
    )
    await proxy.chat(words(300))
    (stats,) = proxy.turnout.forecaster.stats_on(proxy.backend()).values()
    await until(lambda: stats.speeds.is_measured)
    assert stats.reports_cache


async def test_an_absurd_output_limit_harms_nobody(lab):
    server, proxy = await lab.pair("openai", Script(pause_at=0), config={})
    await proxy.save(backends={"a": {"url": server, "slots": 1}})
    server.dialect = type("Lenient", (type(server.dialect),), {"refuses_long_output": False})()
    asked = [asyncio.create_task(proxy.chat(max_tokens=n)) for n in (HUGE, HUGE, HUGE, 9)]
    await proxy.until_queued(3)
    server.gate.set()
    assert [reply.status for reply in await asyncio.gather(*asked)] == [200] * 4


@pytest.mark.parametrize("figure", [HUGE, -5, "NaN", "1e999", '"text"'])
async def test_absurd_figures_from_an_engine_are_not_learned_from(lab, figure):
    server, proxy = await lab.pair()
    choice = '{"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}'
    timings = f'{{"predicted_ms": {figure}, "cache_n": {figure}}}'
    for _ in range(2):
        reply = f'{{"choices": [{choice}], "timings": {timings}}}'
        server.next_replies.append(Response(reply, media_type="application/json"))
    assert [(await proxy.chat(words(300))).status for _ in range(3)] == [200] * 3


async def test_a_refused_request_leaves_what_was_known_of_the_cache(lab):
    server, proxy = await lab.pair()
    history = [user(words(300))]
    await proxy.chat(history)
    index = proxy.turnout.forecaster.index
    known = set(index._holders)
    server.next_replies.append(Response(status_code=400))
    assert (await proxy.chat([*history, user("More.")])).status == 400
    await until(lambda: not proxy.backend().in_flight)
    assert set(index._holders) == known


async def test_a_rescued_request_is_judged_by_the_attempt_that_was_predicted(lab):
    _, proxy = await lab.pair(script=Script("Hm.", "", pressed_answer="Yes."))
    for _ in range(3):
        await proxy.chat()
    assert await proxy.metric("prediction_error_ratio_count") == 2  # the first was a guess


async def test_a_request_to_a_backend_that_has_only_just_come_back_is_recorded(lab):
    server, proxy = await lab.pair("vllm")
    await proxy.chat()
    await server.stop()
    await proxy.until_metric("backend_up", 0)
    is_probed, may_answer = asyncio.Event(), asyncio.Event()

    async def slow_health(*asgi):
        is_probed.set()
        await may_answer.wait()
        await Response()(*asgi)

    # One request sees it down during its probe, and the next sees it up before that is over.
    server.replaced_routes |= {"/health": slow_health, "/metrics": raw(HANG)}
    await server.start()
    await is_probed.wait()
    assert (await proxy.chat()).status == 503
    may_answer.set()
    await proxy.until_metric("backend_up", 1)
    assert (await proxy.chat()).status == 200
    await proxy.until_metric("prediction_error_ratio_count", 1)
    assert 0 <= await proxy.metric("prediction_error_ratio_sum") <= 1
    latest, *_ = (await proxy.http.get("/admin/requests")).json()["requests"]
    assert (latest["status"], latest["predicted_seconds"] > 0) == (200, True)
