"""Reading one answer into the reply, within the timeouts and the limits."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy.chat.request import Kind
from proxy.config.schema import Limits
from proxy.config.values import format_size
from proxy.core import jsonio
from proxy.core.errors import CANCELLED, ApiError
from proxy.core.jsonio import Json
from proxy.engines.failures import (
    Cause,
    Failed,
    Failure,
    broken,
    failure_from,
    failure_from_response,
)
from proxy.relay.capture import Capture
from proxy.relay.draft import Draft
from proxy.relay.machine_headers import heed_the_machine
from proxy.relay.record import Attempt
from proxy.relay.reply import Reply, payload_of
from proxy.upstream.client import Connection, UpstreamError
from proxy.upstream.sse import DONE, EVENT_STREAM, LINES_OF_JSON, Frame, FrameParser, LineParser

_LONGEST_ERROR_BODY = 1 << 20
# After [DONE], it waits this long for the end of the body, which lets the socket be used again.
_LINGER = 0.25
# A timeout may run over by this share, so that its timer need not move at every token.
_SLACK = 0.01
_IDLES_FOR_A_CALL = 5
_LINES = LINES_OF_JSON.encode()


class Receiver:
    """Reads one attempt's answer into the reply, and owns that attempt's timeout.

    It raises Failed for whatever goes wrong, and does not decide what follows.
    """

    def __init__(
        self,
        draft: Draft,
        reply: Reply,
        attempt: Attempt,
        limits: Limits,
        translate: Callable[[Json], Json] | None = None,
    ) -> None:
        self._translate = translate
        self._request = request = draft.request
        self._asked_for_a_stream = draft.is_streamed_from(attempt.target)
        self._reply = reply
        self._attempt = attempt
        self._limits = limits
        timeouts = attempt.target.timeouts
        self._idle = timeouts.idle
        self._longest_without_output = timeouts.first_token
        if draft.terms.body.get("tools") and draft.terms.body.get("tool_choice") != "none":
            # Ollama, and some parsers of the others, send nothing until a call is complete.
            self._idle = max(_IDLES_FOR_A_CALL * timeouts.idle, timeouts.first_token)
            self._longest_without_output = self._idle
        self._health = attempt.target.backend.health
        self._signs_seen = self._health.signs_of_life
        self._awaited = "first token" if request.streamed else "reply"
        self._timeout = timeouts.first_token if request.streamed else timeouts.whole_reply
        self._now = asyncio.get_running_loop().time
        self._due = self._now() + self._timeout
        self._timer = asyncio.timeout_at(self._due)
        self._last_output = 0.0
        self._done = self._has_vanished = False
        self._size = 0

    async def run(self, answering: Awaitable[Connection], capture: Capture | None) -> None:
        """Raises Failed, unless the reply was complete by then."""
        backend = self._attempt.target.backend
        is_turnout = self._attempt.target.engine.is_turnout
        if may_vanish := is_turnout or backend.settings.wake:
            backend.on_vanishing.add(self._give_up)
        try:
            async with self._timer:
                with await answering as answer:
                    if is_turnout:
                        heed_the_machine(answer.headers, self._attempt, self._reply.outlet.headers)
                    answer.tap = capture.exchanges[-1].received.add if capture else None
                    await self._read(answer)
        except (Failed, TimeoutError, UpstreamError) as error:
            if isinstance(error, TimeoutError) and self._reply.outlet.sending:
                raise ApiError(CANCELLED, "client_stalled", "the client stopped reading") from None
            if not self._done and not self._reply.is_complete:
                raise Failed(self._failure(error)) from None
        finally:
            if may_vanish:
                backend.on_vanishing.discard(self._give_up)

    def _give_up(self) -> None:
        if not (self._timer.expired() or self._reply.outlet.sending):
            self._has_vanished = True
            self._wait_for(0, self._now())

    def _failure(self, error: Exception) -> Failure:
        if self._has_vanished:
            return Failure(Cause.BROKEN, "its machine stopped answering")
        if isinstance(error, TimeoutError):
            is_busy = self._health.signs_of_life > self._signs_seen
            message = f"no {self._awaited} came within {self._timeout:g} s"
            return Failure(Cause.TIMEOUT, message, while_serving_others=is_busy)
        return failure_from(error, "the connection broke before the reply was finished")

    async def _read(self, answer: Connection) -> None:
        reply = self._reply
        status = answer.status
        is_media = self._request.kind is Kind.MEDIA
        kind = answer.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        is_stream = kind == EVENT_STREAM.encode()
        if 300 <= status < 400:
            raise broken(f"it redirects (HTTP {status}); put the final address in its `url`")
        if status >= 400:
            raise Failed(failure_from_response(status, await answer.read_all(_LONGEST_ERROR_BODY)))
        if kind == b"text/html":
            raise broken("it sent an HTML page in place of JSON")
        # A server may give a whole reply all the same, which a client that asked for one can have.
        has_frames = is_stream or kind == _LINES
        if (
            self._request.streamed
            or (self._asked_for_a_stream and has_frames)
            or (is_media and is_stream)
        ):
            await self._read_frames(answer, LineParser() if kind == _LINES else FrameParser())
        elif is_media and not kind.endswith(b"json"):
            while data := await answer.read():
                reply.read_bytes(data, answer.headers)
                self._note_read(len(data), has_output=True)
                await reply.outlet.flush()
        elif is_stream:
            raise broken("it sent a stream in place of a whole reply")
        else:
            data = await answer.read_all(self._limits.reply)
            reply.read_whole(self._translated(Frame(data)).data if self._translate else data)

    def _translated(self, frame: Frame) -> Frame:
        if self._translate is None or frame.data == DONE:
            return frame
        return Frame(jsonio.dumps(self._translate(payload_of(frame.data, frame.event))))

    async def _read_frames(self, answer: Connection, parser: FrameParser) -> None:
        while data := await answer.read():
            if not self._done:
                saw_done = self._take(parser, data)
                del data  # Otherwise every waiting stream would hold on to its last read.
                await self._reply.outlet.flush()
                if self._attempt.stopped and self._reply.is_complete:
                    return  # Leaving the rest unread closes the connection, which frees the slot.
                if saw_done:
                    self._end_stream()
                    self._wait_for(_LINGER, self._now())
        if not self._done:
            for frame in parser.end():
                # A line cut short by the end is a break, and says nothing about the JSON.
                if frame.data.endswith((b"}", b"]")) or frame.event == b"error":
                    self._reply.read_frame(self._translated(frame))
            self._end_stream()

    def _take(self, parser: FrameParser, data: bytes) -> bool:
        """Returns whether the last frame has come."""
        has_output = saw_done = False
        for frame in parser.feed(data):
            has_output |= self._reply.read_frame(
                self._translated(frame) if self._translate else frame
            )
            saw_done = frame.data == DONE
            if saw_done or (self._attempt.stopped and self._reply.is_complete):
                break
        if len(parser.pending) > self._limits.event:
            raise broken(f"it sent an event of over {format_size(self._limits.event)}")
        self._note_read(len(data), has_output=has_output)
        return saw_done

    def _end_stream(self) -> None:
        if not self._reply.may_end:
            raise broken("its stream ended before the reply was finished")
        self._done = True

    def _note_read(self, size: int, *, has_output: bool) -> None:
        self._size += size
        if self._size > self._limits.reply:
            raise broken(f"its reply is over {format_size(self._limits.reply)}")
        self._signs_seen = self._health.reply_flowed()
        if self._request.kind is Kind.CHAT and not self._request.streamed:
            return  # A whole reply has one timeout, however it is fetched.
        # Until the first token only its own timeout runs, so a long prompt never seems idle.
        now = self._now()
        if has_output:
            self._last_output = now
            self._awaited = "further output"
            self._timeout = self._idle
            self._wait_for(self._idle, now)
        elif self._last_output:  # Pings and empty deltas come while it works, but not for ever.
            left = self._last_output + self._longest_without_output - now
            self._timeout = self._idle if self._idle <= left else self._longest_without_output
            self._wait_for(min(self._idle, left), now)

    def _wait_for(self, seconds: float, now: float) -> None:
        due = now + seconds
        slack = seconds * _SLACK
        if not due <= self._due <= due + slack:
            self._due = due + slack
            self._timer.reschedule(self._due)
