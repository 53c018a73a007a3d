"""The bodies of one request as they passed, in bounded room."""

from collections.abc import Mapping

_HEADERS = ("content-type", "anthropic-version", "user-agent", "x-turnout-reasoning")
_START = 960 << 10
_END = 64 << 10  # So much is kept of the end of each body, which says how it finished.
_MOST_EXCHANGES = 4


class Body:
    __slots__ = ("end", "size", "start")

    def __init__(self) -> None:
        self.start = bytearray()
        self.end = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        room = _START - len(self.start)
        self.size += len(data)
        self.start += data[:room]
        if len(data) > room:
            self.end += data[max(room, len(data) - _END) :]
            del self.end[:-_END]

    @property
    def kept(self) -> int:
        return len(self.start) + len(self.end)


class CapturedAttempt:
    """What was sent and received in one attempt."""

    __slots__ = ("attempt", "path", "received", "sent")

    def __init__(self, attempt: int, path: str) -> None:
        self.attempt = attempt
        self.path = path
        self.sent = Body()
        self.received = Body()


class Capture:
    def __init__(self, headers: Mapping[str, str]) -> None:
        self.headers = {name: headers[name][:200] for name in _HEADERS if name in headers}
        self.asked = Body()
        self.answered = Body()
        self.exchanges: list[CapturedAttempt] = []
        self.changed_line = ""  # The engine read its prompt again from this line on.

    def begin_exchange(self, attempt: int, path: str, content: bytes) -> None:
        """If there are many attempts, only the first and the latest are kept."""
        self.exchanges.append(exchange := CapturedAttempt(attempt, path))
        exchange.sent.add(content)
        if len(self.exchanges) > _MOST_EXCHANGES:
            del self.exchanges[1]

    @property
    def kept(self) -> int:
        upstream = sum(each.sent.kept + each.received.kept for each in self.exchanges)
        return self.asked.kept + self.answered.kept + upstream
