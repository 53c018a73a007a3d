"""Markers, trapped calls and JSON, with no I/O: text in, what the client gets out."""

import json
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.chat.choice import Choice, Treatment
from proxy.chat.events import Reasoning, Text, ToolCall
from proxy.chat.request import declared_tools
from proxy.chat.splitter import Piece, Splitter
from proxy.chat.trapped_calls import CallTrap
from proxy.config.marker_families import FAMILIES
from proxy.config.schema import MODES, ReasoningSettings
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
points = st.lists(st.integers(0, 999), max_size=12)


class Result(NamedTuple):
    reasoning: str
    content: str
    calls: tuple = ()


def run(pieces, family="auto", mode="separate", as_field=False, **options):
    markers = ReasoningSettings(markers=family).markers
    choice, out = Choice(0, Treatment(mode, markers, **options)), []
    for piece in filter(None, pieces):
        (choice.add_reasoning if as_field else choice.add_content)(piece, out)
    choice.end_attempt(out)
    choice.close(out)
    functions = [event.fragment["function"] for event in out if isinstance(event, ToolCall)]
    return Result(
        "".join(event.text for event in out if isinstance(event, Reasoning)),
        "".join(event.text for event in out if isinstance(event, Text)),
        tuple((f["name"], json.loads(f["arguments"])) for f in functions),
    )


def every_way(text, **options):
    """The one result of the whole text, of single characters, and of each cut in two."""
    result = run([text], **options)
    for pieces in (text, *([text[:n], text[n:]] for n in range(len(text)))):
        assert run(pieces, **options) == result, pieces
    return result


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("auto", "<think>R</think>A"),
        ("auto", "\n <think>\nR\n</think>\n\nA"),
        ("auto", "[THINK]R[/THINK]A"),
        ("auto", "<seed:think>R</seed:think>A"),
        ("auto", "<mm:think>R</mm:think>A"),
        ("auto", "◁think▷R◁/think▷A"),
        ("auto", "<|channel>thought\nR<channel|>A"),
        ("auto", "<|inner_prefix|>R<|inner_suffix|>A"),
        ("auto", "<|open|>think<|sep|>R<|close|>think<|sep|><|open|>response<|sep|>A"),
        ("auto", "<|START_THINKING|>R<|END_THINKING|><|START_RESPONSE|>A<|END_RESPONSE|>"),
        ("auto", "<|START_THINKING|>R<|END_THINKING|><|START_TEXT|>A<|END_TEXT|>"),
        (
            "auto",
            "<|channel|>analysis<|message|>R<|end|><|start|>assistant<|channel|>final<|message|>A<|return|>",
        ),
        ("harmony", "analysisRassistantfinalA"),
        ("granite", "Here's my thought process: R Here is my response: A"),
        ("hunyuan", "<think>\nR\n</think>\n<answer>\nA\n</answer>"),
        ("ernie", "<think>R</think>\n<response>\nA\n</response>\n"),
        (["<<", ">>"], "<<R>>A"),
    ],
)
def test_each_family(family, text):
    assert every_way(text, family=family) == Result("R", "A")


@pytest.mark.parametrize(
    ("text", "options", "reasoning", "content"),
    [
        ("<think>a</think>x <", {}, "a", "x <"),
        ("<th", {}, "", "<th"),
        ("<think>cut </th", {}, "cut </th", ""),
        (
            '<think>easy</think>Split on "</think>", drop "<think>".',
            {},
            "easy",
            'Split on "</think>", drop "<think>".',
        ),
        ("<think>\n\n</think>\n\nEight.", {}, "", "Eight."),
        ("</mm:think>Eight.", {}, "", "Eight."),
        ("  indented", {}, "", "  indented"),
        (" \n", {}, "", " \n"),
        ("analysis shows assistantfinal", {}, "", "analysis shows assistantfinal"),
        ("<think>a</think><answer>4</answer>", {}, "a", "<answer>4</answer>"),
        ("<|channel|>analysis<|message|>a<|end|><|channel|>fnal", {}, "a", "<|channel|>fnal"),
        ("<think>a<|tool_calls_section_begin|>x", {}, "a", "<|tool_calls_section_begin|>x"),
        ("<think>a</think>b", {"family": "none"}, "", "<think>a</think>b"),
        ("legs</think>Eight.", {}, "", "legs</think>Eight."),
        ("legs</think>Eight.", {"opened": True}, "legs", "Eight."),
        ("<think>legs</think>Eight.", {"opened": True}, "legs", "Eight."),
        ("legs</seed:think>Eight.", {"opened": True}, "legs", "Eight."),
        ("[THINK]a[/THINK]b", {"mode": "inline"}, "", "<think>a</think>b"),
        ("<think>never closed", {"mode": "inline"}, "", "<think>never closed</think>"),
        ("<think>a</think>b", {"mode": "content"}, "", "a\n\nb"),
        ("<think>a</think>b", {"mode": "hide"}, "", "b"),
        (" <think>a</think> b", {"mode": "raw", "opened": True}, "", " <think>a</think> b"),
    ],
)
def test_edges(text, options, reasoning, content):
    assert every_way(text, **options) == Result(reasoning, content)


def test_no_more_than_a_possible_marker_is_held_back():
    splitter = Splitter(FAMILIES["auto"])
    assert splitter.feed("<think>a <b </t") == [Piece(True, "a <b ")]
    assert splitter.feed("able>") == [Piece(True, "</table>")]
    assert splitter.feed("</think>x <th") == [Piece(False, "x <th")]
    assert Splitter(FAMILIES["auto"]).feed("<b") == [Piece(False, "<b")]


def markers_of(family):
    return [
        m
        for f in FAMILIES[family]
        for m in f.opens + f.closes + f.interrupts + f.answer_opens + f.answer_closes
    ]


def soup(markers):
    halves = [half for m in markers for half in (m[: len(m) // 2], m[len(m) // 2 :])]
    return st.lists(st.sampled_from([*markers, *halves, "x", "雨", " ", "\n"]), max_size=10).map(
        "".join
    )


@pytest.mark.parametrize("family", FAMILIES)
@given(data=st.data(), points=points, opened=st.booleans())
def test_any_chunking_of_anything_gives_what_the_whole_gives(family, data, points, opened):
    text = data.draw(soup(markers_of(family)))
    for mode in MODES:
        options = {"family": family, "mode": mode, "opened": opened}
        assert run(cut(text, points), **options) == run(text, **options) == run([text], **options)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "none"])
@given(data=st.data(), points=points, thought=st.text("ab <[/", min_size=1))
def test_no_answer_text_is_lost(family, data, points, thought):
    markers = data.draw(st.sampled_from(FAMILIES[family]))
    answer = "A" + data.draw(soup(markers_of(family)) | st.text())
    text = f"{markers.opens[0]}T{thought}T{markers.closes[0]}\n{answer}"
    expected = {
        "separate": (f"T{thought}T", answer),
        "hide": ("", answer),
        "inline": ("", f"<think>T{thought}T</think>{answer}"),
        "content": ("", f"T{thought}T\n\n{answer}"),
        "raw": ("", text),
    }
    for mode in MODES:
        assert run(cut(text, points), family, mode) == Result(*expected[mode])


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
        (CLOCK.removesuffix("\n</tool_call>"), ""),
        ("<tool_call><function=clock></function>", ""),
        (f"{CLOCK} would do it", ""),
        (CLOCK, "It is noon."),
        ("Show it.", CLOCK),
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
]


@given(soup(CALL_PARTS), points)
def test_the_trap_gives_the_same_for_any_chunking_and_loses_nothing(text, points):
    result = run([text], as_field=True, tools=TOOLS)
    assert run(cut(text, points), as_field=True, tools=TOOLS) == result
    assert run(text, as_field=True, tools=TOOLS) == result
    assert text.strip().startswith(result.reasoning)
    assert result.calls or result.reasoning == text.strip()


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode != "raw"])
@pytest.mark.parametrize(
    "wrapping", ["%s", "\n%s\n\nHope that helps {you}!", "```json\n%s\n```", "See [1]: %s. Done."]
)
def test_content_is_only_the_json_that_was_asked_for(mode, wrapping):
    value = r'{"a": ["}", "\"{\\"], "b": {}}'
    text = f"<think>Plan {{it}}.</think>{wrapping % value}"
    assert every_way(text, mode=mode, wants_json=True).content == value


@pytest.mark.parametrize("answer", ["[1, 2]", "I cannot.", '[{"a": 1}, {"b"'])
def test_other_answers_to_a_json_request_are_not_mangled(answer):
    assert every_way(answer, wants_json=True).content == answer


@pytest.mark.parametrize("size", [10, 900, 1024, 5000])
def test_only_the_calls_after_the_last_words_count_however_many_came_before(size):
    call = '<tool_call>{"name": "f", "arguments": {"a": "%s"}}</tool_call>\n' % ("x" * size)
    musing = (
        call * 50 + "No, <tool_call>{oops <function=f><parameter=a>1</parameter></function> so "
    )
    trap = CallTrap({"f": {}})
    released = trap.feed(musing + call * 2)
    rest, calls = trap.end()
    assert (released + rest, calls) == (musing, [("f", {"a": "x" * size})] * 2)
