"""What the client has been sent so far. Each kind of request has its own way to read a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from proxy.chat.choice import Choice
from proxy.chat.events import Usage
from proxy.core import jsonio
from proxy.core.jsonio import Json
from proxy.engines.failures import Failed, broken, failure_from_payload
from proxy.relay.draft import Draft
from proxy.relay.record import Attempt, Ending
from proxy.upstream.sse import Frame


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
        self.delivered = False  # the client has output, which cannot be taken back
        self.choices: dict[int, Choice] = {}  # of a chat
        self.usage: Usage | None = None  # of a chat, over all of its attempts

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        self._draft, self._attempt = draft, attempt
        self.outlet.headers["x-turnout-backend"] = attempt.target.backend.name
        if draft.request.streamed:
            self.outlet.stream_events(self.heartbeat)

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

    def end_attempt(self) -> None:
        return

    def finish(self) -> Ending:
        """Put the end of the reply on the outlet."""
        return Ending()

    def abandon(self) -> None:
        """The reply ends in an error: hand over any text that was still held back."""
        return
