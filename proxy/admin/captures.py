"""A capture for an operator to read, with no key in it."""

import re
import shlex
from collections.abc import Callable
from functools import cache

from proxy.core.jsonio import Json
from proxy.relay.capture import Body, Capture

# A hashed key can only be tried against whole words, and these are the ways that one may end.
_COULD_BE_A_KEY = [
    re.compile(rf"\\(?:u....|.)|{word}", re.ASCII)
    for word in (r"[\w.~+/=-]{8,}", r"[\w+/-]{8,}=*", r"[\w-]{8,}")
]
# A terminal would act on these, and the last stands for bytes that were not text.
_UNFIT_TO_PASTE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ufffd]")
_LONGEST_QUOTE = 200


def _text(body: Body) -> str:
    gap = f"\n[{body.size - body.kept:,} bytes are left out]\n" * (body.size > body.kept)
    return (body.start + gap.encode() + body.end).decode(errors="replace")


def _curl(url: str, headers: dict[str, str], body: str) -> str | None:
    """The body goes through a pipe, since an argument may have only 128 KiB."""
    lines = [f"printf %s {shlex.quote(body)} |", f"  curl -N {shlex.quote(url)} \\"]
    lines += [f"  -H {shlex.quote(f'{name}: {value}')} \\" for name, value in headers.items()]
    command = "\n".join([*lines, '  -H "authorization: Bearer $TURNOUT_KEY" --data-binary @-'])
    return None if _UNFIT_TO_PASTE.search(command) else command


def shown(
    capture: Capture, url: str, hide: Callable[[str], str], is_a_key: Callable[[str], bool]
) -> Json:
    """This is slow.

    `hide` knows keys as they are written, and `is_a_key` also knows hashed ones.
    """

    @cache
    def cleaned(word: str) -> str:
        return "[key]" if is_a_key(word) else word

    def clean(text: str) -> str:
        text = hide(text)
        for pattern in _COULD_BE_A_KEY:
            text = pattern.sub(lambda word: cleaned(word[0]), text)
        return text

    headers = {name: clean(value) for name, value in capture.headers.items()}
    asked = clean(_text(capture.asked))
    is_whole = capture.asked.size == capture.asked.kept
    return {
        "headers": headers,
        "request": asked,
        "attempts": [
            {"number": each.attempt, "path": each.path}
            | {"sent": clean(_text(each.sent)), "received": clean(_text(each.received))}
            for each in list(capture.exchanges)
        ],
        "reply": clean(_text(capture.answered)),
        "changed_line": clean(capture.changed_line)[:_LONGEST_QUOTE],
        "curl": _curl(url, headers, asked) if is_whole else None,
    }
