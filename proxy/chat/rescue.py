"""The texts of a rescue: how a thought is closed, what only signs off, and what is promoted."""

import re
from functools import lru_cache

from proxy.chat.history import texts_of
from proxy.chat.splitter import possible_marker_start
from proxy.config.marker_families import Markers
from proxy.core.jsonio import Json

_TIME_IS_UP = "\n\nMy time to think is up"
# After an output limit, the answer has little room too.
CLOSING = f"{_TIME_IS_UP}, so I will now write the answer itself, as briefly as I can.\n"
# A model that is told to write "the answer" guesses one before it has finished the work.
CLOSING_OF_A_BUDGET = (
    f"{_TIME_IS_UP}, so I will now write my full reply, and finish the work in it.\n"
)
CLOSING_WITH_TOOLS = f"{_TIME_IS_UP}, so I will now act on what I have worked out.\n"
# A model that is asked here for a whole answer starts over, and is right less often.
ASKING = (
    "Your time to think is up. Now write the answer itself, as briefly as you can, "
    "in the language of my request."
)
ASKING_WITH_TOOLS = "Your time to think is up. Now act on what you have worked out."
# A small model may repeat any of these sentences.
ECHO = re.compile(
    r"(?:(?:my |your )?time to think is up"
    r"|I will now (?:write the answer|write my full reply|act on what))"
    r"[^.:\n]*[.:]?\s*",
    re.IGNORECASE,
)
_END_OF_A_LOOP = 200
_LONGEST_SIGN_OFF = 400
_TELLING_LENGTH = 48  # So many characters of a sentence's beginning are enough to recognise it.
_SHORTEST_CUT_MARK = 2
_SENTENCE_END = re.compile(r"[.!?\n。！？]")
_SIGN_OFF = re.compile(
    r"\W*(?:(?:and|so|ok|okay|please|just|but)\W+)*(?:"
    r"(?:i )?hope (?:this|that|it|you|i)|let me know|feel free|do(?:n.t| not) hesitate"
    r"|if (?:you (?:have|need|want|would like)|you.d like|there.s|there is) (?:any|more|further)"
    r"|(?:is there )?anything else|(?:do you have )?any (?:other|more|further) questions"
    r"|you.re welcome|you are welcome|good luck (?:with|on) your|have a (?:good|great|nice) day"
    r"|(?:i.m |i am )?(?:glad|happy|here) (?:to|i could) (?:help|assist)"
    # These begin answers too, so they count only as a whole sentence.
    r"|(?:(?:thanks|thank you)(?: \w+ much| a lot| again| for (?:asking|\w+ (?:help|question)))?"
    r"|good luck|happy coding|cheers|that(?:.s| is) (?:all|it)|(?:as|see) (?:\w+ )?above"
    r"|best regards)\W*$"
    r"|ich hoffe|j.espère|espero que|spero che|надеюсь|希望(?:这|对|能|以上)|如果?[你您]?还?有其他"
    r")",
    re.IGNORECASE,
)


def _says_something(sentence: str) -> bool:
    return any(map(str.isalnum, sentence)) and not _SIGN_OFF.match(sentence[:_TELLING_LENGTH])


def is_sign_off(text: str) -> bool:
    """A model that answered in its thinking often adds only "I hope this helps"."""
    if len(text) > _LONGEST_SIGN_OFF:
        return False
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]
    is_symbols = bool(sentences) and not any(map(str.isalnum, text))
    return not is_symbols and not any(map(_says_something, sentences))


def is_thanks(message: Json) -> bool:
    """Whether the user only says thanks, to which a sign-off is the right answer."""
    return message["role"] == "user" and is_sign_off("\n".join(texts_of(message)))


def is_surely_an_answer(beginning: str) -> bool:
    *ended, last = _SENTENCE_END.split(beginning)
    sentences = [*ended, last] if len(last) >= _TELLING_LENGTH else ended
    return len(beginning) > _LONGEST_SIGN_OFF or any(map(_says_something, sentences))


@lru_cache(maxsize=64)
def marks_of(families: tuple[Markers, ...]) -> tuple[str, ...]:
    """Returns the markers of these families, the longest first."""
    tags = (family for family in families if not family.prose)
    marks = {
        mark for f in tags for mark in (*f.opens, *f.closes, *f.answer_opens, *f.answer_closes)
    }
    return tuple(sorted(marks, key=len, reverse=True))


def _without_marks(text: str, families: tuple[Markers, ...]) -> str:
    for mark in marks_of(families):
        text = text.replace(mark, "")
    return text


def without_cut_mark(text: str, families: tuple[Markers, ...]) -> str:
    """The output limit can fall inside a marker."""
    start = possible_marker_start(text, marks_of(families))
    return text[:start] if len(text) - start >= _SHORTEST_CUT_MARK else text


def answer_within(thought: str, families: tuple[Markers, ...]) -> str:
    """What follows the last closing marker, if anything does, and otherwise all of it."""
    thought = without_cut_mark(thought, families)
    closers = (closer for family in families if not family.prose for closer in family.closes)
    start = max((thought.rfind(c) + len(c) for c in closers if c in thought), default=0)
    ending = _without_marks(thought[start:], families).strip()
    return ending or _without_marks(thought, families).strip()


def closing(*, has_tools: bool, is_over_budget: bool = False) -> str:
    return CLOSING_WITH_TOOLS if has_tools else CLOSING_OF_A_BUDGET if is_over_budget else CLOSING


def closed_thought(thought: str, last_line: str, *, has_looped: bool = False) -> str:
    """The model's own text, and then a last line that makes it stop thinking.

    With no such line, a model starts its working afresh and runs into the limit again.
    """
    if has_looped:  # One round of the loop is kept.
        thought = thought[: thought.find(thought[-_END_OF_A_LOOP:]) + _END_OF_A_LOOP]
    return thought.partition(_TIME_IS_UP)[0] + last_line


def handed_back(thought: str, *, has_tools: bool) -> tuple[Json, ...]:
    """The turns that give a model its own thought, where no engine can go on from that."""
    asking = ASKING_WITH_TOOLS if has_tools else ASKING
    return {"role": "assistant", "content": thought}, {"role": "user", "content": asking}
