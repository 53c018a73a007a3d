"""Tool calls that a server left as text, in every format and at every split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.chat.calls.calls_in_text import CallExtractor
from proxy.chat.calls.formats import CLOSERS, READERS
from proxy.chat.request import declared_tools
from tests.support.choices import Result, every_way, points, run, soup
from tests.support.client import tool
from tests.support.wire import cut

TYPES = {
    "s": {"type": "string"},
    "i": {"type": "integer"},
    "b": {"type": "boolean"},
    "o": {"type": "object"},
    "n": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = declared_tools({"tools": [tool("clock"), tool("set", **TYPES)]})
CLOCK = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
ARGUMENTS = '{"s": "7", "i": 3}'
NAMED = f'{{"name": "set", "arguments": {ARGUMENTS}}}'
QWEN = "<function=set>\n<parameter=s>\n7\n</parameter>\n<parameter=i>\n3\n</parameter>\n</function>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
HARMONY = f"<|channel|>commentary to=functions.set<|constrain|>json<|message|>{ARGUMENTS}"
FORMATS = {
    "hermes": f"<tool_call>{NAMED}</tool_call>",
    "hermes with no closer": f"<tool_call>\n{NAMED}",
    "qwen": f"<tool_call>\n{QWEN}\n</tool_call>",
    "qwen with no opener": f"{QWEN}\n</tool_call>",
    "gemma": '<|tool_call>call:set{s:<|"|>7<|"|>,i:3}<tool_call|>',
    "old mistral": f"[TOOL_CALLS] [{NAMED}]",
    "mistral": f"[TOOL_CALLS]set{ARGUMENTS}",
    "raw mistral": f"[TOOL_CALLS]set[ARGS]{ARGUMENTS}",
    "glm": "<tool_call>set\n<arg_key>s</arg_key>\n<arg_value>7</arg_value>"
    "<arg_key>i</arg_key><arg_value>3</arg_value></tool_call>",
    "gpt-oss": f"{HARMONY}<|call|>",
    "gpt-oss with no closer": HARMONY,
    "deepseek v3": DEEPSEEK % f"function<｜tool▁sep｜>set\n```json\n{ARGUMENTS}\n```",
    "deepseek v3.1": DEEPSEEK % f"set<｜tool▁sep｜>{ARGUMENTS}",
    "deepseek v3.2": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="set">'
    '<｜DSML｜parameter name="s" string="true">7</｜DSML｜parameter>'
    '<｜DSML｜parameter name="i" string="false">3</｜DSML｜parameter>'
    "</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "llama": "<|python_tag|>" + NAMED.replace("arguments", "parameters"),
    "llama with no tag": NAMED.replace("arguments", "parameters"),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.set:0"
    f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax": '<minimax:tool_call><invoke name="set"><parameter name="s">7</parameter>'
    '<parameter name="i">3</parameter></invoke></minimax:tool_call>',
}
CALL = ("set", {"s": "7", "i": 3})
each_format = pytest.mark.parametrize("markup", FORMATS.values(), ids=FORMATS)


@each_format
def test_each_format_becomes_a_real_call(markup):
    assert every_way(markup, tools=TOOLS) == Result("", "", (CALL,))
    text = f"Let me look.\n{markup}"
    assert every_way(text, tools=TOOLS) == Result("", "Let me look.", (CALL,))
    assert every_way(text, as_field=True, tools=TOOLS) == Result("Let me look.", "", (CALL,))
    assert run(f"{text}\n{markup}", tools=TOOLS).calls == (CALL, CALL)


@each_format
def test_it_stays_text_if_it_is_undeclared_quoted_or_raw(markup):
    for text in (
        markup.replace("set", "wipe"),
        f"It looks like this: {markup} and that is all.",
        f"Like this:\n```\n{markup}",
        f"Like this:\n```\n{markup}\n```",
        f"Like this: `{markup}`",
        f"Like this:\n\n    {markup}",
    ):
        assert run(text, tools=TOOLS) == run([text], tools=TOOLS) == Result("", text)
    assert run(markup) == run(markup, tools=TOOLS, mode="raw") == Result("", markup)


@each_format
def test_arguments_are_never_completed(markup):
    for end in range(markup.rindex("3") + 1):
        assert run([f"So: {markup[:end]}"], tools=TOOLS) == Result("", f"So: {markup[:end]}")


def test_gemma_nests_without_quotes():
    markup = '<|tool_call>call:set{o:{k:[1,true,<|"|>a,}"<|"|>],e:{}},b:false}<tool_call|>'
    arguments = {"o": {"k": [1, True, 'a,}"'], "e": {}}, "b": False}
    assert every_way(markup, tools=TOOLS).calls == (("set", arguments),)


def test_a_value_may_hold_the_closing_tag():
    markup = "<function=set><parameter=s>\n<function>\n</function>\n</parameter></function>"
    assert every_way(markup, tools=TOOLS).calls == (("set", {"s": "<function>\n</function>"}),)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "clock", "age": 3}',
        '[{"name": "clock"}, 1]',
        'It is defined as {"name": "set", "parameters": {"type": "object"}}',
        '<tool_call>{"name": "set", "args": {"s": "a"}}</tool_call>',
        '<tool_call>{"name": "set", "arguments": {"i": 1e999}}</tool_call>',
        f"<tool_call><function=set><parameter=s>\nA call that was cut holds {CLOCK}",
    ],
)
def test_what_would_have_to_be_guessed_stays_text(text):
    assert every_way(text, tools=TOOLS) == Result("", text)


@pytest.mark.parametrize(
    ("markup", "calls"),
    [
        (CLOCK, [("clock", {})]),
        ("<tool_call><function=clock></function></tool_call>", [("clock", {})]),
        ("<function=clock>\n</function>\n", [("clock", {})]),
        (f"{CLOCK}\n{CLOCK}", [("clock", {})] * 2),
        (
            '<tool_call>{"name":"set","arguments":{"s":"</tool_call>"}}</tool_call>',
            [("set", {"s": "</tool_call>"})],
        ),
        (
            "<tool_call>\n<function=set>\n<parameter=s>\n007\n a</parameter> b\n</parameter>\n"
            "<parameter=i>\n7\n</parameter><parameter=b>True</parameter>"
            '<parameter=o>{"k": [1]}</parameter><parameter=n>null</parameter>\n'
            "</function>\n</tool_call>",
            [
                (
                    "set",
                    {"s": "007\n a</parameter> b", "i": 7, "b": True, "o": {"k": [1]}, "n": None},
                )
            ],
        ),
    ],
)
def test_a_call_that_ends_the_reasoning_becomes_real(markup, calls):
    thought = f"Maybe {CLOCK} or not. Yes."
    expected = Result(thought, "", tuple(calls))
    assert every_way(f"<think>{thought}\n{markup}</think>", tools=TOOLS) == expected
    assert every_way(f"{thought}\n{markup}", as_field=True, tools=TOOLS) == expected
    for mode in ("inline", "content"):
        result = run(f"<think>Yes. {markup}", mode=mode, tools=TOOLS)
        assert (result.content.replace("<think>", "").replace("</think>", ""), result.calls) == (
            "Yes.",
            tuple(calls),
        )


@pytest.mark.parametrize(
    ("reasoning", "answer"),
    [
        (CLOCK.replace("clock", "rm"), ""),
        (f"{CLOCK} would do it", ""),
        (CLOCK, "It is noon."),
    ],
)
def test_any_other_call_stays_text(reasoning, answer):
    assert every_way(f"<think>{reasoning}</think>{answer}", tools=TOOLS) == Result(
        reasoning, answer
    )


def test_tool_choice_narrows_what_counts_as_declared():
    tools = [tool("a"), tool("b")]
    assert declared_tools({"tools": tools, "tool_choice": "none"}) == {}
    assert list(declared_tools({"tools": tools, "tool_choice": {"function": {"name": "b"}}})) == [
        "b"
    ]


CALL_PARTS = [
    *(CLOCK, "<tool_call>", "</tool_call>", "<function=", "set>", "</function>", "<parameter=s>"),
    *("</parameter>", '{"name":"set",', '"arguments":{"s":"', '"}}', "{", "\\", "x" * 150),
    *(*READERS, *CLOSERS, *FORMATS.values(), "set", "`", ARGUMENTS),
]


@given(soup(CALL_PARTS), points, st.booleans())
def test_the_trap_gives_the_same_for_any_chunking_and_loses_nothing(text, points, as_field):
    options = {"as_field": as_field, "tools": TOOLS, "family": "none"}
    result = run([text], **options)
    assert run(cut(text, points), **options) == run(text, **options) == result
    shown = (result.reasoning + result.content).strip()
    assert text.strip().startswith(shown)
    assert result.calls or shown == text.strip()


@pytest.mark.parametrize("size", [10, 900, 1024, 5000])
def test_only_the_calls_after_the_last_words_count_however_many_came_before(size):
    call = '<tool_call>{"name": "f", "arguments": {"a": "%s"}}</tool_call>\n' % ("x" * size)
    musing = (
        call * 50 + "No, <tool_call>{oops <function=f><parameter=a>1</parameter></function> so "
    )
    trap = CallExtractor({"f": {}})
    released = trap.feed(musing + call * 2)
    rest, calls = trap.end()
    assert (released + rest, calls) == (musing.rstrip(), [("f", {"a": "x" * size})] * 2)
