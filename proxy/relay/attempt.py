"""One request to one backend, from the first byte out to the last byte in."""

import zlib
from collections.abc import AsyncIterator, Awaitable
from dataclasses import replace
from typing import cast

import httpx

from proxy.config.schema import Limits
from proxy.config.values import format_size
from proxy.engines.failures import Cause, Failure, failure_from_response
from proxy.fleet.catalog import Target
from proxy.fleet.probing import describe_connection_error
from proxy.jsonio import Json
from proxy.relay.channel import EVENT_STREAM
from proxy.relay.job import Failed, Job, broken
from proxy.relay.sse import DONE, FrameParser

_LONGEST_ERROR_BODY = 1 << 20
# After [DONE], how long to wait for the end of the body that lets the socket be used again.
_LINGER = 0.25


class ClientStalled(Exception):
    """The client stopped reading for longer than the idle timeout."""


class Attempt:
    def __init__(self, job: Job, target: Target, limits: Limits) -> None:
        self._job = job
        self._target = target
        self._limits = limits
        timeouts = target.timeouts
        self._awaited = "first token" if job.streamed else "reply"
        self._patience = timeouts.first_token if job.streamed else timeouts.whole_reply
        self._deadline = job.channel.deadline
        self._health = target.backend.health
        self._signs_seen = self._health.signs_of_life
        self._done = False
        self._size = 0

    async def run(self, transport: httpx.AsyncBaseTransport, body: Json) -> Failure | None:
        try:
            with self._deadline.after(self._patience):
                response = await transport.handle_async_request(self._request(body))
                try:
                    await self._read(response)
                finally:
                    await cast(httpx.AsyncByteStream, response.stream).aclose()
        except Failed as failed:
            return None if self._job.is_complete else self._without_secrets(failed.failure)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            slow = isinstance(error, httpx.ConnectTimeout)
            reason = "it does not accept connections" if slow else describe_connection_error(error)
            return Failure(Cause.UNREACHABLE, reason)
        except (TimeoutError, httpx.TransportError) as error:
            return self._interrupted(error)
        return None

    def _interrupted(self, error: Exception) -> Failure | None:
        if isinstance(error, TimeoutError) and self._job.channel.sending:
            raise ClientStalled from None
        if self._done or self._job.is_complete:
            return None
        if isinstance(error, TimeoutError):
            return Failure(
                Cause.TIMEOUT,
                f"no {self._awaited} came within {self._patience:g} s",
                while_serving_others=self._health.signs_of_life > self._signs_seen,
            )
        return Failure(Cause.BROKEN, "the connection broke before the reply was finished")

    def _without_secrets(self, failure: Failure) -> Failure:
        for secret in self._target.backend.peer.secrets:
            failure = replace(failure, message=failure.message.replace(secret, "[key]"))
        return failure

    def _request(self, body: Json) -> httpx.Request:
        """None of the client's headers is forwarded: not its key, and not its Host."""
        call, target = self._job.call, self._target
        content = self._job.encode(body, target)
        url, usual = target.backend.peer.address(call.path)
        extensions = {"timeout": {"connect": target.timeouts.connect}}
        stream = httpx.ByteStream(content)  # as `content`, httpx would work out the headers again
        own = (
            (b"content-type", call.content_type.encode()),
            (b"content-length", b"%d" % len(content)),
            (b"x-request-id", self._job.meter.request_id.encode()),
        )
        return httpx.Request("POST", url, headers=usual + own, stream=stream, extensions=extensions)

    async def _read(self, response: httpx.Response) -> None:
        job, status = self._job, response.status_code
        headers = {name.lower(): value for name, value in response.headers.raw}
        kind = headers.get(b"content-type", b"").decode("latin-1").partition(";")[0].strip().lower()
        if 300 <= status < 400:
            raise broken(f"it redirects (HTTP {status}); put the final address in its `url`")
        body = aiter(cast(httpx.AsyncByteStream, response.stream))
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            body = _inflated(body, encoding.decode("latin-1"))
        if status >= 400:
            raise Failed(failure_from_response(status, await _collect(body, _LONGEST_ERROR_BODY)))
        if kind == "text/html":
            raise broken("it sent an HTML page in place of JSON")
        if job.streamed or (job.accepts_any_body and kind == EVENT_STREAM):
            await self._read_frames(body)
        elif job.accepts_any_body and not kind.endswith("json"):
            async for data in body:
                job.read_bytes(data, response.headers)
                await self._pass_on(len(data))
        elif kind == EVENT_STREAM:
            raise broken("it sent a stream in place of a whole reply")
        else:
            job.read_whole(await _collect(body, self._limits.reply))

    async def _read_frames(self, body: AsyncIterator[bytes]) -> None:
        job, parser = self._job, FrameParser()
        async for data in body:
            if self._done:
                continue
            saw_done, size = self._take_frames(parser, data), len(data)
            del data  # or every waiting stream would hold on to its last read
            await self._pass_on(size)
            if saw_done:
                job.end_stream()
                self._done = True
                self._deadline.after(_LINGER)
        if not self._done:
            for frame in parser.end():
                # A line cut short by the end is a break, and says nothing about the JSON.
                if frame.data.endswith((b"}", b"]")) or frame.event == b"error":
                    job.read_frame(frame)
            job.end_stream()

    def _take_frames(self, parser: FrameParser, data: bytes) -> bool:
        """Returns whether the last one has come."""
        for frame in parser.feed(data):
            self._job.read_frame(frame)
            if frame.data == DONE:
                return True
        if len(parser.pending) > self._limits.event:
            raise broken(f"it sent an event of over {format_size(self._limits.event)}")
        return False

    def _pass_on(self, size: int) -> Awaitable[None]:
        self._size += size
        if self._size > self._limits.reply:
            raise broken(f"its reply is over {format_size(self._limits.reply)}")
        self._signs_seen = self._health.signs_of_life = self._health.signs_of_life + 1
        # Until the first token only its own timeout runs, so a long prompt never seems idle.
        if self._job.has_output:
            self._awaited, self._patience = "further output", self._target.timeouts.idle
            self._deadline.after(self._patience)
        return self._job.channel.flush()


async def _inflated(body: AsyncIterator[bytes], encoding: str) -> AsyncIterator[bytes]:
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise broken(f"it used the encoding {encoding}, though asked for none")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    async for data in body:
        try:
            while piece := inflater.decompress(data, 1 << 16):
                yield piece
                data = inflater.unconsumed_tail
        except zlib.error:
            raise broken("it sent gzip that cannot be unpacked") from None


async def _collect(body: AsyncIterator[bytes], limit: int) -> bytes:
    parts, size = [], 0
    async for data in body:
        parts.append(data)
        size += len(data)
        if size > limit:
            raise broken(f"its reply is over {format_size(limit)}")
    return b"".join(parts)
