"""Why Turnout ends an attempt, or one of its choices, when nothing has failed."""

from enum import StrEnum, auto


class Stop(StrEnum):
    LOOP = auto()  # The model keeps repeating itself.
    BUDGET = auto()  # The thought has used up its tokens or its time.
    DERAILED = auto()  # What followed a cut thought was no answer.
    WINDOW = auto()  # Nothing was sent, since the server must first be given a longer window.
