"""Giving an engine its earlier calls as it wrote them, where a client has only reordered them."""

from collections import OrderedDict
from dataclasses import dataclass

from proxy.chat.repairs.messages import Messages, calls_of
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

_MOST_CHARACTERS = 8 << 20
_LONGEST_CALL = 256 << 10
_OVERHEAD = 300


@dataclass(slots=True)
class _Spelling:
    written: str
    meaning: int | None = None  # This is the hash of its canonical form, once that is needed.
    # This is the hash of the text that a client sent last, and whether that meant the same.
    compared: tuple[int, bool] = (0, False)

    def in_place_of(self, sent: str) -> str:
        if len(sent) > _LONGEST_CALL or sent == self.written:
            return sent
        if self.compared[0] != hash(sent):
            self.meaning = self.meaning or hash(jsonio.canonical(self.written))
            self.compared = hash(sent), hash(jsonio.canonical(sent)) == self.meaning
        return self.written if self.compared[1] else sent


class CallSpellings:
    """Owns the arguments of the calls that each client was given lately, by the calls' ids."""

    def __init__(self) -> None:
        self._spellings = OrderedDict[tuple[str, str], _Spelling]()
        self._size = 0

    def note(self, client: str, identity: str, arguments: str) -> None:
        key = client, identity
        if len(arguments) > _LONGEST_CALL or key in self._spellings:
            return
        self._spellings[key] = _Spelling(arguments)
        self._size += len(arguments) + _OVERHEAD
        while self._size > _MOST_CHARACTERS:
            self._size -= len(self._spellings.popitem(last=False)[1].written) + _OVERHEAD

    def as_written(self, client: str, messages: Messages) -> Messages:
        if not self._spellings:
            return messages
        return [self._message(client, each) if "tool_calls" in each else each for each in messages]

    def _message(self, client: str, message: Json) -> Json:
        calls = calls_of(message)
        respelt = [self._call(client, call) for call in calls]
        return message if respelt == calls else {**message, "tool_calls": respelt}

    def _call(self, client: str, call: Json) -> Json:
        function = as_object(call.get("function"))
        sent = function.get("arguments")
        key = client, str(call.get("id"))
        if key not in self._spellings or not isinstance(sent, str):
            return call
        self._spellings.move_to_end(key)
        written = self._spellings[key].in_place_of(sent)
        return call if written is sent else {**call, "function": {**function, "arguments": written}}
