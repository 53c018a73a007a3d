"""Predicting how a client will send an answer back, and checking each prediction."""

from collections import deque
from dataclasses import dataclass, field

from proxy.chat.history import reasoning_in
from proxy.chat.repairs.messages import is_text, parts_of
from proxy.chat.request import Request
from proxy.core.jsonio import Json
from proxy.core.recent import Recent

_MOST_MISSES = 5
_REMEMBERED_CALLERS = 256
_OPEN_PREDICTIONS = 32
_TELLING_END = 64  # An answer is recognised by so many of its last characters.


@dataclass(eq=False, slots=True)
class Caller:
    """One kind of request of one program. A chat's requests for titles are another kind."""

    misses: int = 0  # It has been read ahead for so often since a prediction last came true.
    # If this guess is wrong, nothing is read that would replace a thought which is still wanted.
    returns_thoughts: bool = True
    thought_then_called: int = 0  # This marks the latest prompt to which the model replied so.
    predictions: deque["NextTurn"] = field(default_factory=lambda: deque(maxlen=_OPEN_PREDICTIONS))

    @property
    def is_predictable(self) -> bool:
        return self.misses < _MOST_MISSES


@dataclass(eq=False, slots=True)
class NextTurn:
    """The prediction that a prompt comes again, with its answer and then a user's message."""

    caller: Caller
    prompt_mark: int  # It is 0 for a prompt that is too short to have one.
    answer_end: str
    had_thought: bool
    has_come: bool = False
    was_acted_on: bool = False
    tokens_read: int = 0

    def note_work(self) -> None:
        self.caller.misses += not self.was_acted_on
        self.was_acted_on = True


class NextTurns:
    """Owns the open predictions, and how well each caller's have held.

    It goes on predicting for a caller that is no longer read ahead for, so that one hit ends that.
    """

    def __init__(self) -> None:
        self._callers: Recent[object, Caller] = Recent(_REMEMBERED_CALLERS)

    def _caller_of(self, request: Request) -> Caller:
        if (caller := self._callers.get(key := _kind_of(request))) is None:
            self._callers.put(key, caller := Caller())
        return caller

    def note_call_after_a_thought(self, request: Request) -> None:
        self._caller_of(request).thought_then_called = _mark_of(request)

    def predict(self, request: Request, answer: str, had_thought: bool) -> NextTurn:
        caller = self._caller_of(request)
        predicted = NextTurn(caller, _mark_of(request), answer.strip()[-_TELLING_END:], had_thought)
        caller.predictions.appendleft(predicted)
        return predicted

    def confirm(self, request: Request) -> NextTurn | None:
        """Returns the prediction that this request makes true, if any."""
        if request.prefixes.is_first_turn:
            return None
        caller = self._callers.get(_kind_of(request))
        if caller and caller.thought_then_called:
            _see_what_became_of_the_thought(caller, request)
        answer = _last_answer(request.body["messages"])
        if caller is None or answer is None:
            return None
        text = "".join(part["text"] for part in parts_of(answer) if is_text(part)).rstrip()
        marks = (0, *request.prefixes.hashes)
        for predicted in caller.predictions:
            if predicted.prompt_mark in marks and text.endswith(predicted.answer_end):
                caller.predictions.remove(predicted)
                caller.misses = 0
                predicted.has_come = True
                if predicted.had_thought:
                    caller.returns_thoughts = _has_a_thought(answer)
                return predicted
        return None


def _has_a_thought(message: Json) -> bool:
    texts = (part["text"] for part in parts_of(message) if is_text(part))
    return bool(reasoning_in(message)) or "".join(texts).lstrip().startswith("<think>")


def _see_what_became_of_the_thought(caller: Caller, request: Request) -> None:
    """A client that drops a thought within a turn will not send one back at the next."""
    messages = request.body["messages"]
    if messages[-1]["role"] == "tool" and caller.thought_then_called in request.prefixes.hashes:
        last: Json = next((m for m in reversed(messages) if m["role"] == "assistant"), {})
        caller.returns_thoughts &= _has_a_thought(last)
        caller.thought_then_called = 0


def _mark_of(request: Request) -> int:
    return request.prefixes.hashes[-1] if request.prefixes.hashes else 0


def _kind_of(request: Request) -> object:
    return request.client, request.program, request.model, request.streamed, "tools" in request.body


def _last_answer(messages: list[Json]) -> Json | None:
    """It is None unless a new turn follows that answer."""
    if messages[-1]["role"] in ("assistant", "tool"):
        return None
    return next((each for each in reversed(messages) if each["role"] == "assistant"), None)
