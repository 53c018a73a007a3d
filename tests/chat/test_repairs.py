"""The repairs of a request, with no I/O."""

import copy
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.chat.repairs.table import TABLE, Quirk, mended, proven, remedy
from proxy.config.repair_names import ALL_REPAIRS, Repair
from tests.support.client import assistant, tool, user
from tests.support.histories import (
    AWKWARD,
    any_history,
    calling,
    lost_from,
    result,
    system,
    with_image,
)
from tests.support.templates import TEMPLATES, Refusal, rendered


def accepted(family, messages, quirks=()):
    """The prompt in the end, and the quirks that it took."""
    body = {"messages": messages}
    while True:
        try:
            return rendered(family, mended(body, quirks, ALL_REPAIRS)[0]), quirks
        except Refusal as refusal:
            quirks = remedy(str(refusal), body, quirks, ALL_REPAIRS)
            assert quirks, f"nothing mends: {refusal}"


def after(refusal, **body):
    body.setdefault("messages", [user("Hi")])
    quirks = remedy(refusal, body, (), ALL_REPAIRS)
    return quirks and mended(body, quirks, ALL_REPAIRS)[0]


@pytest.mark.parametrize("family", TEMPLATES)
def test_any_history_gets_past_with_all_of_its_text(family):
    chance = random.Random(family)
    for messages in (*AWKWARD.values(), *(any_history(chance, n % 9 + 1) for n in range(300))):
        original = copy.deepcopy(messages)
        prompt, quirks = accepted(family, messages)
        assert not lost_from(prompt, messages), messages
        assert family == "gemma" or Quirk(Repair.TOOLS_AS_TEXT) not in quirks, messages
        assert messages == original


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_longer_history_is_mended_to_begin_as_the_shorter_one_did(family):
    chance = random.Random(family)
    for _ in range(200):
        shorter = [user("Hi"), *any_history(chance, 4)]
        longer = [*shorter, assistant("Yes."), *any_history(chance, 3)]
        prompt, quirks = accepted(family, longer)
        earlier, same_quirks = accepted(family, shorter, quirks)
        assert same_quirks != quirks or prompt.startswith(earlier), shorter


@pytest.mark.parametrize("repair", TABLE)
def test_no_repair_touches_a_plain_chat(repair):
    body = {"messages": [user("Hi"), assistant("Hello."), user("Bye")], "temperature": 0}
    assert mended(body, (Quirk(repair),), ALL_REPAIRS) == (body, [])


scalars = st.none() | st.booleans() | st.integers(-1, 5000) | st.sampled_from(["", "a", "text"])
KEYS = (
    *("content", "type", "text", "tool_calls", "tool_call_id", "id", "function", "name", "custom"),
    *("arguments", "parameters", "properties", "items", "pattern", "anyOf", "$ref", "image_url"),
    *("reasoning_content", "effort", "allowed_tools", "tools", "json_schema", "schema"),
)
anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=12,
)
any_message = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "developer", "user", "assistant", "tool", "Bot", ""])},
    optional=dict.fromkeys(("content", "tool_calls", "tool_call_id", "reasoning"), anything),
)
any_body = st.fixed_dictionaries(
    {"messages": st.lists(any_message, min_size=1, max_size=5)},
    optional=dict.fromkeys(
        ("tools", "tool_choice", "response_format", "reasoning", "reasoning_effort"), anything
    ),
)


@given(any_body)
def test_nonsense_is_left_for_the_engine_to_refuse(body):
    original = copy.deepcopy(body)
    for quirks in (*((Quirk(repair),) for repair in TABLE), tuple(map(Quirk, TABLE))):
        assert mended(body, quirks, ALL_REPAIRS)[0]["messages"]
    assert body == original


QWEN_LEVELS = (
    "Unexpected reasoning effort %s. Supported types are xhigh (default), medium, and low."
)


@pytest.mark.parametrize(
    ("refusal", "sent", "level"),
    [
        (QWEN_LEVELS % "high", "high", "xhigh"),
        (QWEN_LEVELS % "minimal", "minimal", "low"),
        ('invalid reasoning value: "xhigh" (must be "high", "medium", or "low")', "xhigh", "high"),
        ('"tiny" does not support thinking', "high", None),
    ],
)
def test_a_refused_effort_becomes_the_nearest(refusal, sent, level):
    assert after(refusal, reasoning_effort=sent).get("reasoning_effort") == level


def test_a_level_that_is_accepted_is_sent_as_it_is():
    body = {"messages": [user("Hi")], "reasoning_effort": "high"}
    quirks = remedy(QWEN_LEVELS % "high", body, (), ALL_REPAIRS)
    assert mended(body | {"reasoning_effort": "low"}, quirks, ALL_REPAIRS)[1] == []


def test_empty_tools_go_with_their_choice_unless_a_call_is_demanded():
    refusal = "`tools` must not be an empty array."
    assert after(refusal, tools=[], tool_choice="auto") == {"messages": [user("Hi")]}
    assert after(refusal, tools=[], tool_choice="required") is None


def test_patterns_are_mended_at_any_depth_and_a_parameter_of_that_name_survives():
    text = {"type": "string"}
    declared = tool(
        "find",
        pattern=text,
        ids={"type": "array", "items": {"anyOf": [text | {"pattern": "[0-9]+"}]}},
        year=text | {"pattern": r"^\d{4}-[\w.]+$"},
        options={"type": "object", "default": {"pattern": "x"}},
    )
    body = after("JSON schema conversion failed:\nPattern must start with '^'", tools=[declared])
    found = body["tools"][0]["function"]["parameters"]["properties"]
    assert (found["pattern"], found["options"]["default"]) == (text, {"pattern": "x"})
    assert found["ids"]["items"]["anyOf"] == [text | {"description": "(pattern: [0-9]+)"}]
    assert "\\" not in found["year"]["pattern"]
    assert re.match(found["year"]["pattern"], "2024-a_b.c")


def test_sound_calls_stay_and_results_still_pair():
    sound, cut = calling("c1"), calling("c2", arguments='{"path": "no')
    messages = [user("Hi"), sound, result("c1", "A"), cut, result("c2", "B")]
    body = after("Failed to parse tool call arguments as JSON", messages=messages)
    kept = calling("c2", arguments='{"invalid_json":"{\\"path\\": \\"no"}')
    assert body["messages"] == [*messages[:3], kept, messages[4]]


def test_only_an_old_image_gives_way_to_a_note():
    refusal = "image input is not supported"
    assert after(refusal, messages=[with_image("See?")]) is None
    body = after(refusal, messages=[with_image("See?"), assistant("Yes."), user("And?")])
    assert re.fullmatch(r"See\?\s+\[An image was left out.*\]", body["messages"][0]["content"])


def test_the_newest_images_stay_within_a_stated_limit():
    messages = [with_image("a"), assistant("."), with_image("b"), assistant("."), with_image("c")]
    body = after("At most 2 image(s) may be provided in one prompt.", messages=messages)
    assert (body["messages"][1:], type(body["messages"][0]["content"])) == (messages[1:], str)


@pytest.mark.parametrize(
    ("refusal", "body", "repair"),
    [
        (
            "Stream options can only be defined when `stream=True`.",
            {"stream_options": {}},
            "stream_options",
        ),
        (
            "chat_template_kwargs is not supported for Mistral tokenizers.",
            {"chat_template_kwargs": {"enable_thinking": False}},
            "template_arguments",
        ),
        (
            "json: cannot unmarshal array into Go struct field .tools.function.parameters"
            ".properties.type of type string",
            {"tools": [tool("f", a={"type": ["string", "null"]})]},
            "schema_type_lists",
        ),
        (
            "Failed to initialize samplers: failed to parse grammar",
            {"tools": [tool("f", a={"type": "string", "maxLength": 100_000})]},
            "schema_bounds",
        ),
        (
            "JSON schema conversion failed:\nUnrecognized schema",
            {"tools": [tool("f", a={"type": "str"})]},
            "schema_shapes",
        ),
        (
            "messages.0.user.cache_control: Extra inputs are not permitted",
            {"messages": [user("Hi") | {"cache_control": {}}]},
            "extra_fields",
        ),
        (
            "unsupported content[].type",
            {"messages": [user([{"type": "input_text", "text": "Hi"}])]},
            "unknown_parts",
        ),
        (
            "System message cannot contain images.",
            {"messages": [with_image("Hi") | {"role": "system"}, user("Hi")]},
            "misplaced_images",
        ),
        (
            "Not the same number of function calls and responses",
            {"messages": [user("Hi"), calling("c1"), user("Stop")]},
            "missing_results",
        ),
        (
            "Cannot have 2 or more assistant messages at the end of the list.",
            {"messages": [user("Hi"), assistant("A"), assistant("B")]},
            "final_assistants",
        ),
        (
            "Assistant response prefill is incompatible with enable_thinking.",
            {"messages": [user("Hi"), assistant("A")]},
            "prefill",
        ),
        (
            "Assistant message must have either content or tool_calls, but not none.",
            {"messages": [user("Hi"), assistant(""), user("Well?")]},
            "empty_messages",
        ),
        (
            'can only concatenate str (not "list") to str',
            {"messages": [user([{"type": "text", "text": "Hi"}])]},
            "text_parts",
        ),
        (
            "Jinja Exception: words that nobody has seen before",
            {"messages": [system("A"), user("Hi"), system("B")]},
            "late_system",
        ),
    ],
)
def test_each_refusal_calls_for_its_repair(refusal, body, repair):
    body = {"messages": [user("Hi")], **body}
    assert [quirk.repair for quirk in remedy(refusal, body, (), ALL_REPAIRS)] == [repair]
    assert remedy(refusal, body, (), ()) is None


def part(kind):
    return {"messages": [user([{"type": kind, "text": "a"}]), assistant("Yes."), user("And?")]}


OLD_IMAGE = {"messages": [with_image("See?"), assistant("Yes."), user("And?")]}
PREFILL = {"messages": [user("Hi"), assistant("A")]}


@pytest.mark.parametrize(
    ("refusal", "odd", "working"),
    [
        ("invalid image input", OLD_IMAGE, OLD_IMAGE),
        ("At most 0 video(s) may be provided", part("video_url"), OLD_IMAGE),
        ("Unsupported content part type", part("reasoning"), part("video_url")),
        (
            "prefill is incompatible with enable_thinking",
            PREFILL,
            PREFILL | {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "messages.0.user.cache_control: Extra inputs are not permitted",
            {"messages": [user("Hi") | {"cache_control": {}, "author": "a"}]},
            {"messages": [user("Hi") | {"author": "a"}]},
        ),
        (
            "Pattern must start with '^'",
            {"messages": [user("Hi")], "tools": [tool("f", a={"pattern": "a"})]},
            {"messages": [user("Hi")], "tools": [tool("f", a={"pattern": r"^(?:[^a]+)\n[$]\^$"})]},
        ),
    ],
)
def test_one_odd_request_does_not_change_those_that_work(refusal, odd, working):
    quirks = proven(remedy(refusal, odd, (), ALL_REPAIRS) or ())
    assert mended(working, quirks, ALL_REPAIRS) == (working, [])


@pytest.mark.parametrize(("refusals", "kept"), [(2, ["late_system"]), (3, [])])
def test_only_the_guess_that_helped_is_remembered(refusals, kept):
    rules = [system("A", "developer"), system("B")]
    body, quirks = {"messages": [*rules, user("Hi"), calling("c"), result("c", "R")]}, ()
    for _ in range(refusals):
        quirks = remedy("Jinja Exception: no", body, quirks, ALL_REPAIRS)
    assert (len(quirks), [quirk.repair for quirk in proven(quirks)]) == (refusals, kept)
