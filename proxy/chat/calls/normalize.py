"""One choice's tool calls, made well formed as their fragments pass."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.chat.calls.declared import Tools, declared_name
from proxy.chat.json_answer import ObjectScan
from proxy.config.repair_names import Repair
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

Fragments = list[tuple[int, Json]]  # each with the position of its call


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def object_text(arguments: str) -> str:
    """Nothing means no arguments, and some engines encode them twice. The rest stays as it is."""
    if arguments.strip() in ("", "null"):
        return "{}"
    try:
        inner = jsonio.loads(arguments)
    except ValueError:
        return arguments
    is_encoded_twice = isinstance(inner, str) and jsonio.object_or_none(inner) is not None
    return inner if is_encoded_twice else arguments


def as_an_object(arguments: str) -> str:
    """Engines refuse a history with broken arguments, and a client would resend it for good.

    Their text is kept, so that the model can see why its call failed.
    """
    is_whole = jsonio.object_or_none(arguments) is not None
    return arguments if is_whole else jsonio.dumps({"invalid_json": arguments}).decode()


def true_finish(reason: str | None, *, has_calls: bool, is_cut: bool) -> str | None:
    if has_calls and reason in ("stop", "tool_calls", None):
        return "length" if is_cut else "tool_calls"
    if reason == "tool_calls":
        return "length" if is_cut else "stop"
    return reason


@dataclass(slots=True)
class _StreamedCall:
    name: str = ""
    opener: str = ""  # the first character of its arguments
    scan: ObjectScan = field(default_factory=ObjectScan)
    is_announced: bool = False
    sent_name: str = ""
    # The client does not have these yet.
    fields: Json = field(default_factory=dict)
    function: Json = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)


class CallNormalizer:
    """`use` is called for each repair that is needed, and says whether it is allowed."""

    def __init__(self, tools: Tools, use: Callable[[Repair], bool]) -> None:
        self._tools = tools
        self._use = use
        self._calls: dict[int, _StreamedCall] = {}
        self._ids: set[str] = set()

    def add(self, position: int, fragment: Json) -> Fragments:
        """A call is held until its name is known to be complete."""
        ready: Fragments = []
        if position not in self._calls:
            latest = next(reversed(self._calls.items()), None)
            if latest and not latest[1].is_announced:
                ready = self._release(*latest)
            self._calls[position] = _StreamedCall()
        call = self._calls[position]
        self._absorb(call, fragment)
        is_known = call.name in self._tools and not call.is_announced
        if call.opener or is_known or "custom" in fragment:
            ready += self._release(position, call)
        return ready

    def _absorb(self, call: _StreamedCall, fragment: Json) -> None:
        function = dict(as_object(fragment.get("function")))
        call.fields |= {key: value for key, value in fragment.items() if key != "function"}
        call.name += str(function.pop("name", None) or "")
        arguments = function.pop("arguments", None)
        if arguments is not None and not isinstance(arguments, str):
            if not self._use(Repair.CALL_ARGUMENTS):
                function["arguments"] = arguments
                call.opener = "{"
            arguments = "" if "arguments" in function else jsonio.dumps(arguments).decode()
        call.function |= function
        if arguments:
            call.arguments.append(arguments)
            call.opener = call.opener or arguments.lstrip()[:1]
            if call.opener == "{":
                call.scan.feed(arguments)

    def _release(self, position: int, call: _StreamedCall, *, final: bool = False) -> Fragments:
        fields = call.fields
        function = call.function
        call.fields = {}
        call.function = {}
        if not call.is_announced:
            fields |= self._missing_from(fields)
        elif "id" in fields or "type" in fields:
            # They have come too late, and clients would join them to the first ones.
            fields = {key: value for key, value in fields.items() if key not in ("id", "type")}
        if "custom" in fields:
            call.is_announced = True
            call.opener = "{"
            return [(position, fields)]
        meant = declared_name(call.name, self._tools) or call.name
        name = meant if meant != call.name and self._use(Repair.CALL_NAME) else call.name
        if rest := name[len(call.sent_name) :]:
            function = {"name": rest, **function}
            call.sent_name = name
        # What does not begin as an object is judged at the end.
        if call.arguments and (call.opener == "{" or final):
            function["arguments"] = "".join(call.arguments)
            call.arguments = []
        elif not call.is_announced:
            function.setdefault("arguments", "")
        call.is_announced = True
        is_news = function or fields.keys() - {"index"}
        return [(position, {**fields, "function": function})] if is_news else []

    def _missing_from(self, fields: Json) -> Json:
        identity = fields.get("id")
        missing = {}
        if not identity or not isinstance(identity, str) or identity in self._ids:
            missing["id"] = identity = new_call_id()
        self._ids.add(identity)
        if not fields.get("type"):
            missing["type"] = "custom" if "custom" in fields else "function"
        return missing if missing and self._use(Repair.CALL_ID) else {}

    def end(self, *, at_limit: bool) -> tuple[Fragments, bool]:
        """What was still held, and whether the last call was cut short."""
        ready: Fragments = []
        *_, last = self._calls.values()
        is_cut = last.scan.is_open or (at_limit and last.opener != "{")
        for position, call in self._calls.items():
            if call.opener != "{" and not (is_cut and call is last):
                text = object_text(written := "".join(call.arguments))
                if text != written and self._use(Repair.CALL_ARGUMENTS):
                    call.arguments = [text]
            ready += self._release(position, call, final=True)
        return ready, is_cut
