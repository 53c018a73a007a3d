"""Markers and JSON, with no I/O: text in, what the client gets out."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.chat.splitter import Piece, Splitter
from proxy.config.marker_families import FAMILIES
from proxy.config.model_settings import MODES
from tests.support.choices import Result, every_way, points, run, soup
from tests.support.wire import cut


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
