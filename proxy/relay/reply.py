"""What the client has been sent so far, across every attempt that adds to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from proxy.chat.choice import Choice
from proxy.chat.events import (
    Usage,
)
from proxy.chat.history import texts_of
from proxy.config.repair_names import Repair
from proxy.context.inputs import Input
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object
from proxy.engines.failures import Failed, broken, failure_from_payload
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Ending
from proxy.upstream.sse import Frame

_REPAIRED = "x-turnout-repaired"


class Outlet(Protocol):
    """The way to the client."""

    headers: dict[str, str]
    sending: bool

    def stream_events(self, heartbeat: Callable[[], bytes]) -> None: ...

    def put(self, data: bytes) -> None: ...

    async def flush(self) -> None: ...


def is_error(payload: Json, event: bytes) -> bool:
    return event == b"error" or bool(payload.get("error")) or payload.get("object") == "error"


def payload_of(data: bytes, event: bytes = b"") -> Json:
    payload = jsonio.object_or_none(data)
    if payload is None and event == b"error":
        payload = {"error": data.decode(errors="replace")}
    if payload is None:
        what = "an HTML page" if data.lstrip().startswith(b"<") else "something unreadable"
        raise broken(f"it sent {what} in place of JSON")
    if is_error(payload, event):
        raise Failed(failure_from_payload(payload))
    return payload


class Reply(ABC):
    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.delivered = False  # The client has output, which cannot be taken back.
        self.choices: dict[int, Choice] = {}  # Only a chat has these.
        # The output of each choice, if the latest attempt gave several in one whole reply.
        self.outputs: list[Input] = []

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        self._draft = draft
        self._attempt = attempt
        self.outputs = []
        self.outlet.headers["x-turnout-backend"] = attempt.target.backend.name
        if draft.step.action is Action.BEGIN:
            self.outlet.headers.pop(_REPAIRED, None)
        if draft.request.streamed:
            self.begin_heartbeats()

    def begin_heartbeats(self) -> None:
        self.outlet.stream_events(self.heartbeat)

    def note_repairs(self, repairs: list[Repair]) -> None:
        headers = self.outlet.headers
        self._attempt.repairs = tuple(dict.fromkeys([*self._attempt.repairs, *repairs]))
        told = headers[_REPAIRED].split(", ") if _REPAIRED in headers else []
        headers[_REPAIRED] = ", ".join(dict.fromkeys([*told, *repairs]))

    def _note_outputs(self, choices: list[Json]) -> None:
        if len(choices) < 2:
            return
        for choice in choices:
            if choice.get("finish_reason") == "length" and self._attempt.limit:
                self.outputs.append(Input("", self._attempt.limit))
            else:
                texts = texts_of(as_object(choice.get("message")))
                self.outputs.append(Input(str(choice.get("text") or "".join(texts))))

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def read_frame(self, frame: Frame) -> bool:
        """Returns whether it held any output. Each `read_` method can raise Failed."""

    @abstractmethod
    def read_whole(self, data: bytes) -> None: ...

    def read_bytes(self, data: bytes, headers: dict[bytes, bytes]) -> None:
        raise NotImplementedError

    @property
    def may_end(self) -> bool:
        """Whether a clean end is no fault. An engine may give fewer choices than were asked for."""
        return self.delivered

    @property
    def is_complete(self) -> bool:
        """Whether every choice that was asked for is finished, so that a break loses nothing."""
        return False

    @property
    def has_faulty_calls(self) -> bool:
        return False

    def end_attempt(self) -> None:
        return

    def finish(self, usage: Usage | None) -> Ending:
        """Put the end of the reply on the outlet."""
        return Ending()

    def abandon(self) -> None:
        """The reply ends in an error: hand over any text that was still held back."""
        return
