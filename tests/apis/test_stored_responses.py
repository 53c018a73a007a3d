import openai
import pytest

from proxy.apis.responses.store import ResponseStore, Stored
from proxy.simulator.model import Script
from tests.support.client import user, words

READ = {"type": "function", "name": "read", "parameters": {"type": "object"}}


def script(body):
    if body.get("tools") and body["messages"][-1]["role"] == "user":
        return Script("Look.", "", calls=[("read", {"path": "a"})])
    return Script("", f"Turn {len(body['messages'])}.")


async def create(sdk, stream=False, **fields):
    response = await sdk.responses.create(model="sim", stream=stream, **fields)
    return [event async for event in response][-1].response if stream else response


@pytest.mark.parametrize("stream", [False, True])
async def test_a_conversation_goes_on_by_its_id(lab, stream):
    server, proxy = await lab.pair(script=script)
    sdk = proxy.sdk()
    first = await create(sdk, stream, input="Read a", instructions="Old.", tools=[READ])
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "4711"}
    second = await create(sdk, stream, input=[result], previous_response_id=first.id)
    await create(sdk, stream, input="Thanks", instructions="New.", previous_response_id=second.id)
    sent = server.requests[-1].body["messages"]
    assert [each["content"] for each in sent] == ["New.", "Read a", "", "4711", "Turn 3.", "Thanks"]
    assert (sent[2]["reasoning_content"], second.previous_response_id) == ("Look.", first.id)
    assert (await sdk.responses.retrieve(second.id)).model_dump() == second.model_dump()

    await sdk.responses.delete(first.id)
    assert (await create(sdk, input="On", previous_response_id=second.id)).output_text == "Turn 5."
    with pytest.raises(openai.NotFoundError, match=f"Response with id '{first.id}' not found"):
        await sdk.responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as gone:
        await create(sdk, stream, input="On", previous_response_id=first.id)
    assert (gone.value.code, gone.value.param) == (
        *("previous_response_not_found", "previous_response_id"),
    )


async def test_an_item_is_found_by_reference_unless_it_was_not_stored(lab):
    server, proxy = await lab.pair(script=script)
    sdk = proxy.sdk()
    kept, unkept = await create(sdk, input="Hi"), await create(sdk, input="Hi", store=False)
    assert (kept.store, unkept.store) == (True, False)
    for reference in ({"type": "item_reference"}, {}):
        await create(sdk, input=[user("Hi"), {"id": kept.output[0].id, **reference}, user("On")])
        assert server.requests[-1].body["messages"][1]["content"] == "Turn 1."
    with pytest.raises(openai.NotFoundError, match="Item with id 'msg_"):
        await create(sdk, input=[{"type": "item_reference", "id": unkept.output[0].id}])


async def test_only_its_own_client_reaches_it(lab):
    _, proxy = await lab.pair(config={"clients": {"ann": "ann-key", "bo": "bo-key"}})
    ann, bo = (proxy.sdk().with_options(api_key=key) for key in ("ann-key", "bo-key"))
    own = await create(ann, input="My secret")
    for attempt in (
        bo.responses.retrieve(own.id),
        bo.responses.delete(own.id),
        create(bo, input="Go on", previous_response_id=own.id),
        create(bo, input=[{"type": "item_reference", "id": own.output[0].id}]),
    ):
        with pytest.raises(openai.APIStatusError, match="not found"):
            await attempt
    assert (await ann.responses.retrieve(own.id)).id == own.id


async def test_shared_turns_are_held_once_and_limits_apply_to_the_whole(lab):
    config = {"limits": {"body": "150KiB", "stored_responses": "200KiB"}}
    _, proxy = await lab.pair(config=config)
    sdk, text = proxy.sdk(), words(20_000)
    first = last = await create(sdk, input=text)
    for _ in range(10):
        last = await create(sdk, input="More", previous_response_id=last.id)
        await create(sdk, input=[user(text), user("Again")])
    assert (await sdk.responses.retrieve(first.id)).id == first.id
    with pytest.raises(openai.BadRequestError, match=r"limits\.body"):
        await create(sdk, input=text, previous_response_id=last.id)
    await proxy.save(limits={"stored_responses": "50KiB"})
    assert (await create(sdk, input=text)).store is False


def stored(text):
    return Stored((text.encode() * 10_000,), {}, {})


def test_the_store_is_bounded_in_bytes_and_age_and_fair_to_its_clients():
    clock = [0]
    store = ResponseStore(lambda: clock[0])
    store.most_bytes, store.most_seconds = 50_000, 100
    store.put("quiet", "q", stored("q"))
    for name in "abcdefgh":
        store.put("busy", name, stored(name))
        assert store.get("busy", "a")
        assert store.size <= 50_000
    assert [name for name in "abcdefgh" if store.get("busy", name)] == ["a", "g", "h"]
    clock[0] = 99
    assert store.get("quiet", "q")
    clock[0] = 101
    assert (store.get("busy", "h"), bool(store.get("quiet", "q"))) == (None, True)
    clock[0] = 300
    store.tidy()
    assert store.size == 0
