"""Judging the real thinker's answers to the word problems."""

import re
from typing import NamedTuple

from tests.bench.paired import gain, print_table
from tests.support.thinker import is_polluted


class Result(NamedTuple):
    is_right: bool
    is_polluted: bool
    is_empty: bool
    is_cut: bool
    tokens: int


def final_number(text, question=""):
    """The one that the answer marks as its result, or else its last that is not the question's."""
    text = re.sub(r"(?<=\d),(?=\d{3})", "", text)
    marked = re.findall(r"(?:boxed\{|Answer\W)[^\d]{0,120}(\d+(?:\.\d+)?)", text)
    given = re.findall(r"\d+", question)
    own = [each for each in re.findall(r"\d+(?:\.\d+)?", text) if each not in given]
    return float((marked or own or ["nan"])[-1])


def judged(reply, answer, question=""):
    assert reply.status == 200, reply.error
    text = reply.content
    return Result(
        final_number(text, question) == answer,
        is_polluted(text),
        not text.strip(),
        reply.finish == "length",
        reply.usage["completion_tokens"],
    )


def print_results(results, ours):
    titles = ("Way", "Right", "Against the default", "Polluted", "Empty", "Cut", "Output tokens")
    rows = []
    for name, theirs in results.items():
        right, polluted, empty, cut, tokens = map(sum, zip(*theirs, strict=True))
        against = "" if theirs is ours else "{:+} ± {:.1f}".format(*gain(theirs, ours))
        mean = round(tokens / len(theirs))
        rows.append((name, f"{right} of {len(theirs)}", against, polluted, empty, cut, mean))
    print_table(titles, rows)
