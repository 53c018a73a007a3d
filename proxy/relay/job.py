"""What differs between routes: the body to send, and how to read what comes back."""

from abc import ABC, abstractmethod
from typing import ClassVar

import httpx

from proxy import jsonio
from proxy.context.prompt import Prompt
from proxy.engines.failures import Cause, Failure, failure_from_payload, is_error
from proxy.events import Usage
from proxy.fleet.catalog import Route, Target
from proxy.jsonio import Json, as_object, positive_int
from proxy.relay.call import Call, with_model_parameters
from proxy.relay.channel import Channel
from proxy.relay.meter import Meter
from proxy.relay.sse import Frame
from proxy.relay.steps import Progress


class Failed(Exception):
    """The reply that is being read has turned out to be a failure."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def broken(message: str) -> Failed:
    return Failed(Failure(Cause.BROKEN, message))


def payload_of(data: bytes, *, is_error_frame: bool = False) -> Json:
    payload = jsonio.object_or_none(data)
    if payload is None and is_error_frame:
        payload = {"error": data.decode(errors="replace")}
    if payload is None:
        what = "an HTML page" if data.lstrip().startswith(b"<") else "something unreadable"
        raise broken(f"it sent {what} in place of JSON")
    if is_error_frame or is_error(payload):
        raise Failed(failure_from_payload(payload))
    return payload


class Job(ABC):
    """One request against one model, through all of its attempts."""

    # Whether a reply that is not JSON can be right, as audio is.
    accepts_any_body: ClassVar[bool] = False

    def __init__(self, call: Call, route: Route, channel: Channel, meter: Meter) -> None:
        self.call = call
        self.route = route
        self.channel = channel
        self.meter = meter
        self.body = with_model_parameters(call.body, route.settings)
        self.messages: list[Json] = []  # of a chat, which is all that can be shortened
        self.streamed = call.streamed
        self.usage: Usage | None = None  # as reported for the current attempt
        self.has_output = False  # in the current attempt
        self._sums_usage = False
        self._prompts: dict[object, Prompt | None] = {}

    @property
    def choices_asked(self) -> int:
        return positive_int(self.body.get("n")) or 1

    # What to send

    def body_for(self, target: Target) -> Json:
        return {**self.body, "model": target.model}

    def prompt_for(self, target: Target) -> Prompt | None:
        """None if this route has no prompt to fit. Targets of one dialect share it."""
        key = target.dialect
        if key not in self._prompts:
            self._prompts[key] = self._make_prompt(target)
        return self._prompts[key]

    def _make_prompt(self, target: Target) -> Prompt | None:
        return None

    def encode(self, body: Json, target: Target) -> bytes:
        if self.call.encode_form:
            return self.call.encode_form(body)
        return jsonio.dumps(body, mend_text=target.backend.engine.needs_well_formed_text)

    def shorten(self, messages: list[Json]) -> None:
        self.messages = messages
        self._prompts.clear()

    def why_unsuitable(self, target: Target) -> str | None:
        return None

    def stream_options_for(self, target: Target) -> Json:
        """Usage is always asked for, and passed on only if the client asked too."""
        return as_object(self.body.get("stream_options")) | target.backend.engine.stream_options

    # Reading the reply

    def begin_attempt(self, target: Target) -> None:
        self.usage, self.has_output = None, False
        self._sums_usage = target.backend.engine.usage_per_choice
        if self.streamed:
            self.channel.stream_events(self.heartbeat)

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def read_frame(self, frame: Frame) -> None: ...

    @abstractmethod
    def read_whole(self, data: bytes) -> None: ...

    def read_bytes(self, data: bytes, headers: httpx.Headers) -> None:
        raise NotImplementedError

    @property
    def is_complete(self) -> bool:
        """Whether every choice that was asked for is finished, so that a break loses nothing."""
        return False

    @property
    def may_end(self) -> bool:
        """Whether a clean end is no fault. An engine may give fewer choices than were asked for."""
        return self.has_output

    def end_stream(self) -> None:
        if not self.may_end:
            raise broken("its stream ended before the reply was finished")

    def end_attempt(self, failure: Failure | None) -> None:
        return

    def note_usage(self, reported: object, *, thinking: bool = False) -> None:
        if not isinstance(reported, dict) or not reported:
            return
        usage = Usage.read(reported)
        if self.usage and self._sums_usage:
            usage = self.usage.plus_output(usage.completion, usage.reasoning)
        self.usage = usage
        self.meter.catch_up(usage.completion, usage.completion if thinking else usage.reasoning)

    # What happens next

    @property
    def is_continuing(self) -> bool:
        """Whether the next attempt adds to a reply, rather than begins one."""
        return False

    def progress(self, failure: Failure | None) -> Progress:
        return Progress(delivered=self.has_output)

    def restart(self) -> None:
        return

    def follow_up(self) -> None:
        raise NotImplementedError

    def resume(self) -> None:
        raise NotImplementedError

    def prompt_before_break(self, target: Target) -> Prompt | None:
        """While resuming, the prompt without the reply so far."""
        return None

    def account_for_break(self, opening: int, continued: int | None) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Put the end of the reply on the channel."""
        return

    def abandon(self) -> None:
        """The reply ends in an error: hand over any text that was still held back."""
        return
