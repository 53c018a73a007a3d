import json
import random
import re

import pytest

from proxy.chat.loops import LoopWatch


def tokens_until_noticed(text):
    watch, tokens = LoopWatch(), re.findall(r" ?[A-Za-z]{1,6}|\s+|.", text)
    return next((count for count, token in enumerate(tokens) if watch.feed(token)), None)


PARAGRAPH = " ".join(random.Random(1).choices(["so", "wait", "then", "the", "file", "is"], k=400))


@pytest.mark.parametrize(
    "unit",
    ["Let me check.\n", " the", "!", "\n", " \n", "让我再检查一下。", "Wait, 7 × 8. ", PARAGRAPH],
)
def test_a_loop_is_noticed_within_4000_tokens_wherever_it_begins(unit):
    for opening in ("", "A sound beginning. " + " ".join(map(str, range(999)))):
        tokens = [*re.findall(r" ?\w+|.", opening), *re.findall(r"(?s) ?[a-z]+|.", unit) * 5000]
        watch = LoopWatch()
        noticed = next(count for count, token in enumerate(tokens) if watch.feed(token))
        assert 0 < noticed - len(re.findall(r" ?\w+|.", opening)) < 4000


@pytest.mark.parametrize(
    "text",
    [
        json.dumps([0] * 128),
        json.dumps([0.0] * 1536),
        json.dumps([[0] * 32] * 32, indent=2),
        "0x00, " * 1024,
        json.dumps(["CEST", "CET"] * 600),
        "".join(f"| {n} | pending | none |\n" for n in range(5000)),
        "|   |   |   |\n" * 500,
        "".join(f"{n}. I will not talk in class.\n" for n in range(5000)),
        "I will not talk in class.\n" * 100,
        "<tr><td></td><td></td></tr>\n" * 300,
    ],
    ids=lambda text: text[:20],
)
def test_tables_and_data_are_not_loops(text):
    assert tokens_until_noticed(text) is None


def test_even_data_cannot_repeat_for_ever():
    assert 8000 < tokens_until_noticed("0, " * 20_000) < 16_000
