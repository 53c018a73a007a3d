import asyncio
import calendar

import anthropic
import openai
import pytest

from proxy.config.quota import Period
from proxy.simulator.model import Script, render
from proxy.usage.quotas import Meter, QuotaCounters
from tests.support.client import bearer, user, words
from tests.support.waiting import until
from tests.support.wire import as_json


def limited(**limits):
    return {"clients": {"anonymous": {"limits": limits}, "bo": "his"}}


async def test_a_burst_gets_exactly_the_limit_and_other_clients_are_not_held_back(lab):
    server, proxy = await lab.pair(config=limited(requests="5/min"))
    replies = await asyncio.gather(*(proxy.chat() for _ in range(20)))
    served = [reply for reply in replies if reply.status == 200]
    assert sorted(r.headers["x-ratelimit-remaining-requests"] for r in served) == list("01234")
    assert len(server.requests) == 5
    for reply in (reply for reply in replies if reply not in served):
        assert (reply.status, reply.error["code"]) == (429, "rate_limit_exceeded")
        assert "5 requests per minute" in reply.error["message"]
        assert 0 < int(reply.headers["retry-after"]) <= 60
    assert (await proxy.chat(headers=bearer("his"))).status == 200
    assert await proxy.metric("requests_total", outcome="limited") == 15
    assert await proxy.metric("client_limit_used", kind="requests", period="minute") == 5


async def test_a_request_is_admitted_while_under_and_its_tokens_count_afterwards(lab):
    _, proxy = await lab.pair(config=limited(tokens=["150/hour", "1M/day"]))
    first, second = await proxy.chat(words(100)), await proxy.chat(words(100), stream=True)
    assert int(second.headers["x-ratelimit-remaining-tokens"]) == 150 - first.usage["total_tokens"]
    third = await proxy.chat()
    assert (second.status, third.status, third.headers["x-should-retry"]) == (200, 429, "false")
    await proxy.save(**limited(tokens="1000/hour"))
    left = 1000 - first.usage["total_tokens"] - second.usage["total_tokens"]
    assert (await proxy.chat()).headers["x-ratelimit-remaining-tokens"] == str(left)


async def test_each_api_refuses_in_its_own_shape(lab):
    _, proxy = await lab.pair(config=limited(requests="1/hour"))
    asked = {"model": "sim", "messages": [user("Hi")]}
    await proxy.anthropic().messages.count_tokens(**asked)
    assert (await proxy.chat()).status == 200
    with pytest.raises(anthropic.RateLimitError) as refusal:
        await proxy.anthropic().messages.create(**asked, max_tokens=9)
    assert refusal.value.body["error"]["type"] == "rate_limit_error"
    assert refusal.value.response.headers["anthropic-ratelimit-requests-remaining"] == "0"
    with pytest.raises(openai.RateLimitError):  # and at once, though it is told to retry
        await proxy.sdk().with_options(max_retries=2).responses.create(model="sim", input="Hi")
    assert "rate limit" in (await proxy.post("/api/chat", asked)).error
    assert await proxy.metric("requests_total", outcome="limited") == 3


@pytest.mark.parametrize("fault", ["pause_at", "die_at"])
async def test_a_reply_that_was_abandoned_or_broke_off_counts_what_it_used(lab, fault):
    script = Script(answer=words(50), **{fault: 20})
    _, proxy = await lab.pair("sglang", script, config=limited(tokens="110/hour"))
    async with proxy.open_stream(words(100)) as reply:
        seen = ""
        async for text in reply.aiter_text():
            if (seen := seen + text).count(" word") >= 19 and fault == "pause_at":
                break
    await until(lambda: proxy.metric("client_limit_used"))
    (row,) = (await proxy.usage())["rows"]
    assert row["prompt_tokens"] >= 100 and row["completion_tokens"] >= 19
    assert (await proxy.chat()).status == 429


def test_minutes_and_hours_slide_and_days_and_months_follow_the_calendar():
    quotas, then = QuotaCounters("run"), calendar.timegm((2028, 2, 28, 23, 59, 30))
    quotas.add("ann", "requests", 3, then)
    quotas.add("ann", "requests", 2, then + 20)

    def wait(period, limit, after=20):
        frees_at = quotas.status(Meter("ann", "requests", period), limit, then + after).frees_at
        return frees_at and frees_at - then

    assert [wait(Period.MINUTE, limit) for limit in (6, 5, 2)] == [0, 60, 80]
    assert [wait(Period.MINUTE, 5, after) for after in (59, 60)] == [60, 0]
    assert [wait(period, 5) for period in Period][1:] == [3570, 30, 30 + 86400]


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize("fields", [{}, {"max_tokens": 100}, {"stream": True}])
async def test_a_burst_spends_no_more_than_the_same_requests_in_turn(lab, slots, fields):
    script = Script(answer=words(100))
    _, proxy = await lab.pair(script=script, slots=slots, config=limited(tokens="300/day"))
    replies = await asyncio.gather(*(proxy.chat(words(100), **fields) for _ in range(40)))
    assert sorted(reply.status for reply in replies) == [200] * 2 + [429] * 38
    assert {reply.error["code"] for reply in replies if reply.error} == {"rate_limit_exceeded"}
    (row,) = (await proxy.usage())["rows"]
    assert (row["requests"], row["refused"]) == (2, 38)


async def test_nor_does_a_burst_of_prompts_that_have_a_token_for_each_byte(lab):
    _, proxy = await lab.pair(slots=16, config=limited(tokens="3000/day"))
    replies = await asyncio.gather(*(proxy.chat("1" * 1000, max_tokens=1) for _ in range(16)))
    assert [reply.status for reply in replies].count(200) == 3


async def test_nor_does_one_of_prompts_that_are_mostly_their_template(lab):
    def template(body):
        return words(30) + render(body)

    _, proxy = await lab.pair(template=template, slots=16, config=limited(tokens="100/day"))
    replies = await asyncio.gather(*(proxy.chat("Hi", max_tokens=1) for _ in range(16)))
    assert [reply.status for reply in replies].count(200) == 3


async def test_a_ranking_sets_aside_all_of_its_documents(lab):
    server, proxy = await lab.pair(window=1024, slots=16, config=limited(tokens="50K/day"))
    server.replaced_routes["/v1/rerank"] = as_json({"usage": {"prompt_tokens": 60_000}})
    asked = {"query": "Why?", "documents": [words(400)] * 150}
    replies = await asyncio.gather(*(proxy.post("/v1/rerank", asked) for _ in range(8)))
    assert [reply.status for reply in replies].count(200) == 1


async def test_requests_run_together_while_the_limit_is_far_off(lab):
    script = Script(pause_at=0)
    server, proxy = await lab.pair(script=script, config=limited(tokens="1M/day"))
    asking = asyncio.gather(*(proxy.chat() for _ in range(4)))
    await until(lambda: server.active == 4)
    server.gate.set()
    assert {reply.status for reply in await asking} == {200}


async def test_one_that_waits_behind_its_own_goes_ahead_if_they_used_little(lab):
    server, proxy = await lab.pair(script=Script(pause_at=0), config=limited(tokens="300/day"))
    asking = asyncio.gather(*(proxy.chat() for _ in range(5)))

    async def four_wait():
        running = (await proxy.http.get("/admin/requests?outcome=running")).text
        return server.active and running.count("may use up the limit") >= 4

    await until(four_wait)
    server.gate.set()
    assert ({reply.status for reply in await asking}, server.most_active) == ({200}, 1)
