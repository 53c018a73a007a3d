"""A model that was trained to think and to call tools, behind its own template."""

import json

import pytest

from tests.support.client import user
from tests.support.thinker import is_polluted

QUESTION = "Convert 5 miles to km."
TASKS = (
    "What is the gate code? Look in note.txt.",
    "Please read note.txt, follow what it says, and then tell me the gate code in a sentence.",
    "I forgot the gate code. My note.txt says where it is. Can you find it for me?",
)
FILES = {"note.txt": "The code is in the file gate.txt.", "gate.txt": "The code is 4711."}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
READ = {"name": "read_file", "description": "Reads one file."}
TOOLS = [{"type": "function", "function": READ | {"parameters": SCHEMA}}]
LIMIT, MOST_TURNS = 150, 4


@pytest.mark.parametrize(("limit", "stream"), [(24, False), (100, True)])
async def test_a_cut_thought_gives_a_clean_answer(proxy, limit, stream):
    reply = await proxy.chat(QUESTION, max_tokens=limit, stream=stream)
    assert reply.reasoning and "1.6" in reply.content and not is_polluted(reply.content)
    assert len(proxy.sent) == 2


async def test_the_cache_holds_over_the_cut(proxy):
    reply = await proxy.chat("Why is the sky blue?", max_tokens=24)
    story = (await proxy.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    assert story["attempts"][1]["timings"]["cache_n"] >= reply.usage["prompt_tokens"] + 22


async def test_a_budget_gives_a_clean_answer(proxy):
    hidden = {"x-turnout-reasoning": "hide"}
    reply = await proxy.chat(
        QUESTION, hidden, thinking_budget_tokens=40, max_tokens=100, stream=True
    )
    assert "1.6" in reply.content and not is_polluted(reply.content)
    assert (reply.reasoning, len(proxy.sent)) == ("", 1)


async def test_a_cut_thought_still_leads_to_the_call(proxy):
    task = (
        "Read the file note.txt. It names another file. Read that too, and tell me the code in it."
    )
    reply = await proxy.chat(task, tools=TOOLS, max_tokens=60)
    assert reply.calls[:1] == [("read_file", {"path": "note.txt"})]
    assert len(proxy.sent) == 2 or proxy.is_live  # On another day it may think more briefly.


async def test_a_required_call_goes_on_from_the_cached_thought(proxy):
    fields = {"tools": TOOLS, "tool_choice": "required", "thinking_budget_tokens": 16}
    reply = await proxy.chat("Say hello, and use no tool.", max_tokens=70, **fields)
    ((name, arguments),) = reply.calls
    assert (name, type(arguments["path"]), is_polluted(reply.content)) == ("read_file", str, False)
    story = (await proxy.http.get(f"/admin/requests/{reply.headers['x-request-id']}")).json()
    again = [each for each in story["attempts"] if each["purpose"] == "required_call"]
    assert again or proxy.is_live  # On another day it may call at once.
    assert all(each["timings"]["cache_n"] >= reply.usage["prompt_tokens"] for each in again)


def by_chat(proxy, read):
    """Each of these gives a function that says one thing, and runs tools until it is answered."""
    messages = []

    async def say(text):
        messages.append(user(text))
        for _ in range(MOST_TURNS):
            request = {"model": "sim", "messages": messages, "tools": TOOLS, "max_tokens": LIMIT}
            message = (await proxy.sdk().chat.completions.create(**request)).choices[0].message
            messages.append(message.model_dump(exclude_none=True))
            if not message.tool_calls:
                return message.content
            for call in message.tool_calls:
                output = read(json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
        return ""

    return say


def by_messages(proxy, read):
    messages, tools = [], [READ | {"input_schema": SCHEMA}]

    async def say(text):
        messages.append(user(text))
        for _ in range(MOST_TURNS):
            request = {"model": "sim", "messages": messages, "tools": tools, "max_tokens": LIMIT}
            async with proxy.anthropic().messages.stream(**request) as stream:
                blocks = (await stream.get_final_message()).content
            messages.append({"role": "assistant", "content": blocks})
            if not (uses := [each for each in blocks if each.type == "tool_use"]):
                return blocks[-1].text
            results = ({"tool_use_id": each.id, "content": read(each.input)} for each in uses)
            messages.append(user([{"type": "tool_result", **each} for each in results]))
        return ""

    return say


def by_responses(proxy, read):
    tools = [{"type": "function", **READ, "parameters": SCHEMA}]
    request = {"model": "sim", "tools": tools, "max_output_tokens": LIMIT}

    async def say(news):
        for _ in range(MOST_TURNS):
            response = await proxy.sdk().responses.create(**request, input=news)
            request["previous_response_id"] = response.id
            if not (calls := [each for each in response.output if each.type == "function_call"]):
                return response.output_text
            outputs = (
                {"call_id": c.call_id, "output": read(json.loads(c.arguments))} for c in calls
            )
            news = [{"type": "function_call_output", **each} for each in outputs]
        return ""

    return say


def by_ollama(proxy, read):
    messages = []

    async def say(text):
        messages.append(user(text))
        for _ in range(MOST_TURNS):
            body = proxy.body(messages, tools=TOOLS, stream=False, options={"num_predict": LIMIT})
            messages.append((await proxy.post("/api/chat", body)).response.json()["message"])
            if not (calls := messages[-1].get("tool_calls")):
                return messages[-1]["content"]
            outputs = [read(call["function"]["arguments"]) for call in calls]
            messages.extend({"role": "tool", "content": each} for each in outputs)
        return ""

    return say


@pytest.mark.parametrize("api", [by_chat, by_messages, by_responses, by_ollama])
async def test_a_task_of_several_turns_is_finished(proxy, api):
    """The prompt holds the date, and a model this small fails some wordings on some days."""
    await proxy.save(models={"sim": proxy.config["models"]["sim"] | {"reasoning": "off"}})
    tries = []

    def read(arguments):
        tries[-1].append(arguments.get("path"))
        return FILES.get(arguments.get("path"), "There is no such file.")

    for task in TASKS:
        tries.append([])
        say = api(proxy, read)
        answer = await say(task)
        if "4711" not in answer:
            answer = await say("Then read gate.txt, and tell me the code.")
        assert not is_polluted(answer)
        if "4711" in answer and tries[-1] == ["note.txt", "gate.txt"]:
            return
    pytest.fail(f"No task was finished. It read {tries}.")
