"""The simulator's template adds 5 tokens to a lone user message."""

import asyncio
import copy
import json

import pytest

from proxy.context import counter
from proxy.simulator.model import Script, render, tokenize
from tests.support.client import assistant, tool, user, words
from tests.support.waiting import until
from tests.support.wire import HANG, Recording, failing, frame, raw

COUNTING = ["llamacpp", "vllm", "sglang"]


def sized(tokens):
    return words(tokens - 5)


def counted(server):
    """The bytes that the server was asked to tokenize."""
    return sum(len(r.content) for r in server.side_requests if r.path == "/tokenize")


def sent_limit(server):
    return server.requests[-1].body.get("max_tokens")


@pytest.mark.parametrize("engine", COUNTING)
@pytest.mark.parametrize("stream", [False, True])
async def test_the_cap_is_exact_to_the_token(lab, engine, stream):
    server, proxy = await lab.pair(engine, window=2000)
    server.dialect = copy.copy(server.dialect)
    server.dialect.needs = lambda prompt, limit: 0  # so that any refusal is Turnout's own
    under, at, over = [
        await proxy.chat(sized(n), max_tokens=1, stream=stream) for n in (1999, 2000, 2001)
    ]
    assert (under.status, len(server.requests)) == (200, 1)
    assert at.error["message"].startswith("prompt is too long: 2000 tokens > 1999 maximum.")
    assert over.response.json() == {
        "error": {
            "message": "prompt is too long: 2001 tokens > 2000 maximum. This model's maximum "
            "context length is 2000 tokens. Your input exceeds the context window; reduce the "
            "length of the messages.",
            "type": "invalid_request_error",
            "param": "messages",
            "code": "context_length_exceeded",
            "request_id": over.headers["x-request-id"],
        }
    }
    assert await proxy.metric("context_actions_total", action="reject") == 2


async def test_a_prompt_must_leave_room_for_a_reply_under_the_models_own_limit(lab):
    _, proxy = await lab.pair(model={"context": "2K"})
    assert (await proxy.chat(sized(2048 - 256))).status == 200
    assert "1793 tokens > 1792 maximum" in (await proxy.chat(sized(1793))).error["message"]


@pytest.mark.parametrize("engine", [*COUNTING, "ollama"])
@pytest.mark.parametrize(
    "limit",
    [
        {"max_tokens": 65536},
        {"max_completion_tokens": 4096},
        {"n_predict": 9999, "max_tokens": 5},
        {"n_predict": -1},
        {},
    ],
)
async def test_every_spelling_of_the_limit_is_clamped_in_the_field_that_is_obeyed(
    lab, engine, limit
):
    server, proxy = await lab.pair(engine, window=4096)
    reply = await proxy.chat(sized(500), **limit)
    sent = server.requests[-1].body
    assert reply.status == 200
    assert 0.9 * 3596 <= sent["max_tokens"] <= 3596
    assert not {"n_predict", "max_completion_tokens"} & set(sent)
    assert reply.headers["x-turnout-context"].startswith(
        f"max_tokens={sent['max_tokens']}; requested="
    )


async def test_max_output_applies_even_where_the_window_is_unknown(lab):
    server, proxy = await lab.pair("openai", model={"context": {"max_output": 100}})
    assert "x-turnout-context" not in (await proxy.chat(max_tokens=50)).headers
    reply = await proxy.chat(max_completion_tokens=5000)
    assert server.requests[-1].body["max_completion_tokens"] == 100
    assert reply.headers["x-turnout-context"] == "max_tokens=100; requested=5000"
    assert await proxy.metric("context_actions_total", action="clamp") == 1


@pytest.mark.parametrize(
    "fields", [{}, {"max_tokens": 65536}, {"prompt": sized(5000), "max_tokens": 100}]
)
async def test_a_request_that_clearly_fits_is_not_counted(lab, fields):
    server, proxy = await lab.pair()
    assert (await proxy.chat(**fields)).status == 200
    assert counted(server) == 0


async def test_a_long_conversation_is_tokenized_once_until_it_nears_the_cap(lab):
    server, proxy = await lab.pair(window=65536)
    history = [user(sized(20_000))]
    for _ in range(15):
        reply = await proxy.chat(history, max_tokens=65536)
        room = 65536 - reply.usage["prompt_tokens"]
        assert 0.9 * room <= sent_limit(server) <= room
        history += [assistant(reply.content), user(words(2000))]
    assert counted(server) < 1.1 * len(server.requests[-1].content)

    history[-1] = user("x")
    history[-1] = user(words(65535 - len(tokenize(render({"messages": history}))) + 1))
    assert (await proxy.chat(history, max_tokens=1)).usage["prompt_tokens"] == 65535


async def test_remembered_counts_are_bounded(lab, monkeypatch):
    monkeypatch.setattr(counter, "_REMEMBERED_COUNTS", 1)
    server, proxy = await lab.pair(window=2000)
    sizes = []
    for tokens in (900, 900, 901, 900):
        await proxy.chat(sized(tokens))
        sizes.append(counted(server))
    assert sizes[0] == sizes[1] < sizes[2] < sizes[3]


@pytest.mark.parametrize("engine", COUNTING)
async def test_tools_and_replayed_reasoning_count(lab, engine):
    _, proxy = await lab.pair(engine, window=2000)
    history = [user("Hi"), assistant("Yes", reasoning=words(1000)), user("More")]
    assert (await proxy.chat(history)).status == 200
    tools = [tool("f", x={"description": words(1000)})]
    assert (await proxy.chat(history, tools=tools)).error["code"] == "context_length_exceeded"


async def test_media_cost_a_set_number_of_tokens_not_their_size(lab):
    server, proxy = await lab.pair(
        window=2000, model={"context": {"image_tokens": 700, "audio_tokens": 200}}
    )
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 500_000}}
    sound = {"type": "input_audio", "input_audio": {"data": "A" * 500_000}}
    text = {"type": "text", "text": "Hi"}
    assert (await proxy.chat([user([text, image, image, sound])])).status == 200
    assert (sent_limit(server), counted(server) < 1000) == (2000 - 1600 - 6, True)
    assert "2106 tokens" in (await proxy.chat([user([text, *[image] * 3])])).error["message"]
    for kind in ("video_url", "input_video", "file"):
        refused = await proxy.chat([user([text, *[{"type": kind, kind: {"data": "AAAA"}}] * 3])])
        assert "2106 tokens" in refused.error["message"]


@pytest.mark.parametrize("fault", [failing(500, "no"), raw(HANG)], ids=["fails", "hangs"])
async def test_when_counting_fails_the_request_goes_on_with_the_estimate(lab, fault, monkeypatch):
    monkeypatch.setattr(counter, "_COUNT_TIMEOUT", 0.1)
    server, proxy = await lab.pair(window=2000)
    server.replaced_routes["/apply-template"] = fault
    assert (await proxy.chat(sized(1000))).content == "Paris."
    assert (await proxy.chat("山川草木" * 1000)).error["code"] == "context_length_exceeded"
    assert len(server.requests) == 1


async def test_the_estimate_corrects_itself_from_reported_usage(lab):
    server = await lab.server("openai", window=20_000)
    proxy = await lab.proxy(backends={"a": {"url": server, "context": 10_000}})
    errors = []
    for n in range(6):
        reply = await proxy.chat(" extraordinarily" * (2000 + n))
        errors.append(abs((10_000 - sent_limit(server)) / 1.1 / reply.usage["prompt_tokens"] - 1))
    assert errors[0] > 0.5
    assert errors[-1] < 0.05


async def test_a_models_own_tokenizer_counts_for_an_engine_that_cannot(lab, caplog):
    model = {"type": "BPE", "vocab": {"x": 0}, "merges": []}  # one token for each x
    (lab.folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    context = {"limit": 2000, "tokenizer": str(lab.folder / "tokenizer.json")}
    _, proxy = await lab.pair("openai", model={"context": context})
    await until(lambda: "tokenizer.json is loaded" in caplog.text)
    assert "3010 tokens > 2000" in (await proxy.chat("x" * 3000)).error["message"]


async def test_a_tokenizer_that_cannot_be_loaded_is_a_warning(lab, caplog):
    _, proxy = await lab.pair(
        "openai", model={"context": {"limit": 2000, "tokenizer": "./no.json"}}
    )
    await until(lambda: "tokenizer ./no.json cannot be loaded" in caplog.text)
    assert (await proxy.chat("x" * 3000)).status == 200


@pytest.mark.parametrize("asleep", [False, True])
async def test_ollama_never_gets_a_prompt_that_it_would_cut(lab, asleep):
    server, proxy = await lab.pair("ollama", window=1000, asleep=asleep)
    underestimated = "!" * 1200
    assert (await proxy.chat(underestimated)).error["code"] == "context_length_exceeded"
    assert (
        await proxy.post("/v1/completions", {"model": "sim", "prompt": underestimated})
    ).status == 400
    assert not server.requests
    assert (await proxy.chat(sized(740))).usage["prompt_tokens"] == 740


async def test_ollamas_rehearsal_has_the_effort_of_the_real_request(lab):
    server, proxy = await lab.pair("ollama", window=1000)
    assert (await proxy.chat(sized(740), reasoning_effort="low")).status == 200
    rehearsals = [each.body for each in server.side_requests if each.path == "/api/chat"]
    assert rehearsals[-1]["think"] == server.requests[-1].body["reasoning_effort"] == "low"


async def test_an_unloaded_ollama_model_is_not_refused_by_its_old_window(lab):
    server, proxy = await lab.pair("ollama", window=1000)
    server.asleep, server.window = True, 8000
    await until(lambda: not proxy.backend().facts_of("sim").loaded)
    assert (await proxy.models())["sim"]["context_length"] == 1000
    assert (await proxy.chat(sized(5000))).status == 200


async def short_and_long(lab, **model):
    short, long = await lab.server(window=8000), await lab.server(window=64000)
    return short, long, await lab.proxy(short, long, model={"strategy": "ordered", **model})


@pytest.mark.parametrize(
    ("tokens", "limit", "backend"),
    [(100, 65536, "a"), (5000, 1000, "a"), (5000, 65536, "b"), (9000, 10, "b")],
)
async def test_the_size_picks_the_backend(lab, tokens, limit, backend):
    _, _, proxy = await short_and_long(lab)
    assert (await proxy.chat(sized(tokens), max_tokens=limit)).backend == backend


async def test_a_long_prompt_waits_for_the_long_backend_and_a_cramped_one_need_not(lab):
    _, long, proxy = await short_and_long(lab)
    long.script, long.slots = Script(pause_at=0), 1
    await until(lambda: proxy.backend("b").slots == 1)
    tasks = [asyncio.create_task(proxy.chat(sized(9000))) for _ in range(2)]
    await proxy.until_queued(1)
    assert (await proxy.chat(sized(5000))).backend == "a"
    long.gate.set()
    assert [reply.backend for reply in await asyncio.gather(*tasks)] == ["b", "b"]


async def test_while_the_backend_that_would_fit_is_away_it_is_503_and_the_cap_stays(lab):
    _, long, proxy = await short_and_long(lab)
    await long.stop()
    await proxy.until_metric("backend_up", 1)
    reply = await proxy.chat(sized(9000))
    assert (reply.status, "context" in reply.response.text) == (503, False)
    assert (await proxy.models())["sim"]["context_length"] == 64000
    assert "70000 tokens > 64000" in (await proxy.chat(sized(70000))).error["message"]


async def test_a_fallback_model_takes_what_does_not_fit(lab):
    servers = await lab.server(window=1000), await lab.server(window=9000, models=["big"])
    proxy = await lab.proxy(
        *servers, models={"sim": {"backends": "a", "fallback": "big"}, "big": "b"}
    )
    assert (await proxy.chat(sized(2000))).backend == "b"


@pytest.mark.parametrize("as_frame", [False, True])
async def test_an_engines_own_overflow_moves_the_request(lab, as_frame):
    short, _, proxy = await short_and_long(lab)
    recording = Recording("llamacpp/overflow")
    short.next_replies.append(
        raw(frame(recording.response().json())) if as_frame else recording.app()
    )
    assert (await proxy.chat(stream=True)).backend == "b"
    assert await proxy.metric("context_actions_total", action="reroute") == 1


async def test_a_server_with_an_unknown_window_refusing_only_the_limit_is_asked_without_it(lab):
    server, proxy = await lab.pair("openai", window=4096)
    assert (await proxy.chat(max_tokens=65536)).content == "Paris."
    assert [request.body.get("max_tokens") for request in server.requests] == [65536, None]
    assert "> 4096 maximum" in (await proxy.chat(sized(5000), max_tokens=99)).error["message"]


@pytest.mark.parametrize(
    "prompt", [words(1001), ["short", words(1001)], [7] * 1001, [[7], [7] * 1001]]
)
async def test_completions_are_capped(lab, prompt):
    _, proxy = await lab.pair(window=1000)
    reply = await proxy.post("/v1/completions", {"model": "sim", "prompt": prompt})
    assert "1001 tokens > 1000" in reply.error["message"]


@pytest.mark.parametrize(("engine", "limit"), [("llamacpp", 600), ("vllm", 16)])
async def test_a_completion_without_a_limit_keeps_the_engines_default(lab, engine, limit):
    server, proxy = await lab.pair(engine, window=1000)
    await proxy.post("/v1/completions", {"model": "sim", "prompt": words(400)})
    assert sent_limit(server) == limit


async def test_a_completion_whose_limit_is_refused_is_asked_with_a_smaller_one(lab):
    server, proxy = await lab.pair("vllm")
    server.next_replies.append(failing(400, "This model's maximum context length is 32768 tokens"))
    await proxy.post("/v1/completions", {"prompt": "hi", "max_tokens": 2000})
    assert [request.body["max_tokens"] for request in server.requests] == [2000, 1000]


async def test_many_refusals_still_end_in_the_standard_error(lab):
    servers = [await lab.server("openai") for _ in range(4)]
    for server in servers:
        server.next_replies += [failing(400, "Your input exceeds the context window")] * 2
    proxy = await lab.proxy(*servers, model={})
    assert (await proxy.chat(max_tokens=100)).error["code"] == "context_length_exceeded"


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/chat/completions"])
async def test_an_overflow_of_unknown_size_has_the_engines_words_and_no_numbers(lab, path):
    server, proxy = await lab.pair("openai")
    server.next_replies.append(failing(400, "the input length exceeds the context length"))
    error = (await proxy.post(path, proxy.body(input="Hi"))).error
    assert error["code"] == "context_length_exceeded"
    assert error["message"] == (
        "prompt is too long. Your input exceeds the context window: "
        "the input length exceeds the context length"
    )


async def test_an_embeddings_overflow_has_the_engines_numbers(lab):
    server, proxy = await lab.pair()
    server.next_replies.append((recording := Recording("llamacpp/overflow")).app())
    told = recording.response().json()["error"]
    message = (await proxy.post("/v1/embeddings", {"input": "Hi"})).error["message"]
    assert f"{told['n_prompt_tokens']} tokens > {told['n_ctx']} maximum" in message


@pytest.mark.parametrize("hidden", [["show"], ["show", "ps", "generate", "chat"], ["chat"]])
async def test_an_ollama_behind_a_gateway_that_hides_its_own_routes_still_chats(lab, hidden):
    server = await lab.server("ollama", window=4000)
    server.replaced_routes |= {f"/api/{name}": raw(b"Not Found", status=404) for name in hidden}
    proxy = await lab.proxy(server, model={"context": 4000})
    assert [(await proxy.chat(p)).content for p in ("Hi", words(1500))] == ["Paris."] * 2
    assert sum(request.path == "/api/show" for request in server.side_requests) == 1
