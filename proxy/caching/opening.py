"""The messages before a model's first words, taken apart and put together in another order."""

import re
from dataclasses import dataclass
from itertools import takewhile

from proxy.chat.parts import SYSTEM_CLOSES, SYSTEM_OPENS, as_system_text
from proxy.chat.repairs.messages import Messages, content_from, is_text, parts_of, text_part
from proxy.core.jsonio import Json

_REMINDER = re.compile(r"(<system-reminder>.*?</system-reminder>)\s*", re.DOTALL)
_MOST_REMINDERS = 16


@dataclass(frozen=True, slots=True)
class Opening:
    system: Messages
    # There is one for each of those, and a last one for system text that follows the user's words.
    texts: list[str]
    reminders: list[str]  # Claude Code puts these before the user's words.
    first: Json  # the first user message
    words: list[Json]  # These are the parts that are left of it.

    @classmethod
    def of(cls, messages: Messages) -> "Opening | None":
        system = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
        first = next(iter(messages[len(system) :]), {})
        contents = [content_from(parts_of(each)) for each in system]
        texts = [each for each in contents if isinstance(each, str)]
        if first.get("role") != "user" or len(texts) < len(system):
            return None
        words, late = _without_late_text(parts_of(first))
        reminders, words = _without_reminders(words)
        return cls(system, [*texts, late], reminders, first, words)

    def lines(self) -> list[str]:
        """A reminder counts as one line, so it is never taken apart."""
        return [*"\n".join(self.texts).split("\n"), *self.reminders]

    def rearranged(self, varying: frozenset[int]) -> Messages:
        """`varying` has the numbers of those lines, which follow all the others."""
        steady: list[str] = []
        moved: list[str] = []
        number = 0
        for text in self.texts:
            kept: list[str] = []
            for line in text.split("\n"):
                if number in varying and number - 1 not in varying and kept:
                    moved += [kept[-1]] * _is_a_heading(kept[-1])
                (moved if number in varying else kept).append(line)
                number += 1
            steady.append("\n".join(kept))
        reminders = list(enumerate(self.reminders, number))
        notes = [
            *_tagged(steady.pop()),
            *(each for at, each in reminders if at not in varying),
            *_tagged("\n".join(moved)),
            *(each for at, each in reminders if at in varying),
        ]
        content = content_from([*map(text_part, notes), *self.words])
        system = (each | {"content": text} for each, text in zip(self.system, steady, strict=True))
        return [*(each for each in system if each["content"]), self.first | {"content": content}]


def _without_late_text(parts: list[Json]) -> tuple[list[Json], str]:
    if not (parts and is_text(parts[-1]) and parts[-1]["text"].endswith(SYSTEM_CLOSES)):
        return parts, ""
    words, opener, rest = parts[-1]["text"].partition(f"\n\n{SYSTEM_OPENS}")
    return [*parts[:-1], text_part(words)], rest.removesuffix(SYSTEM_CLOSES) if opener else ""


def _without_reminders(parts: list[Json]) -> tuple[list[str], list[Json]]:
    text = parts[0]["text"] if parts and is_text(parts[0]) else ""
    reminders: list[str] = []
    end = 0
    while len(reminders) < _MOST_REMINDERS and (found := _REMINDER.match(text, end)):
        reminders.append(found[1])
        end = found.end()
    return reminders, [text_part(text[end:]), *parts[1:]] if reminders else parts


def _tagged(text: str) -> list[str]:
    return [as_system_text(text)] if text.strip() else []


def _is_a_heading(line: str) -> bool:
    """It is repeated above the lines that move, which might mean nothing without it."""
    return line.rstrip().endswith(":") or line.startswith("#")
