"""One choice's tool calls, held back until it is known which ones the client should get."""

from dataclasses import dataclass, field, replace
from itertools import product

from proxy.chat.calls.normalize import Fragments, new_call_id
from proxy.chat.calls.retyping import Retyper
from proxy.chat.calls.unread import MOST_CALLS, MeantCall
from proxy.chat.calls.validation import ArgumentChecker, Problem
from proxy.chat.events import Event, ToolCall, joined
from proxy.chat.growing_text import GrowingText
from proxy.chat.reply_options import RepairLog, ReplyOptions
from proxy.config.repair_names import Repair
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

# Arguments go out in pieces, as clients with small read buffers expect.
_LONGEST_PIECE = 8192
_CUT = "it was cut off before its end"


def _why_unread(written: str) -> str:
    """A small model that is told only that its call is wrong writes it again letter for letter."""
    if written.count("{'") > written.count('{"'):
        return 'it has single quotes, but JSON needs double quotes, as in {"key": "value"}'
    if (missing := written.count("{") - written.count("}")) > 0:
        return f"it is not valid JSON, because it needs {missing} more closing brace }} at its end"
    return "it could not be read. Keep to the exact form of a call, and write only plain values"


@dataclass(slots=True)
class HeldCall:
    head: Json  # This is its fragments joined, without the arguments.
    arguments: GrowingText = field(default_factory=GrowingText)
    values: Json = field(default_factory=dict)  # its arguments, once they have been checked
    problems: list[Problem] = field(default_factory=list)
    was_retyped: bool = False

    @classmethod
    def of(cls, name: str, arguments: Json | None) -> "HeldCall":
        call = cls({"id": new_call_id(), "type": "function", "function": {"name": name}})
        call.arguments += b"" if arguments is None else jsonio.dumps(arguments)
        return call

    @property
    def name(self) -> str:
        return str(as_object(self.head.get("function")).get("name") or "")

    def is_like(self, other: "HeldCall") -> bool:
        return self.name == other.name and self.values == other.values

    def likeness(self, other: "HeldCall") -> int:
        return sum(other.values.get(key) == value for key, value in self.values.items())

    def fragments(self) -> list[Json]:
        if "function" not in self.head:
            return [self.head]
        text = self.arguments.text
        function = dict(self.head["function"])
        function.setdefault("arguments", text[:_LONGEST_PIECE])
        later = range(_LONGEST_PIECE, len(text), _LONGEST_PIECE)
        return [
            {**self.head, "function": function},
            *({"function": {"arguments": text[at : at + _LONGEST_PIECE]}} for at in later),
        ]


def absorb(calls: dict[int, HeldCall], position: int, fragment: Json) -> None:
    call = calls.get(position) or calls.setdefault(position, HeldCall({}))
    fields = {key: value for key, value in fragment.items() if key != "index"}
    function = as_object(fields.get("function"))
    if isinstance(arguments := function.get("arguments"), str):
        call.arguments.add(arguments)
        fields["function"] = {key: value for key, value in function.items() if key != "arguments"}
    call.head = joined(call.head, fields)


class HeldCalls:
    """Owns the calls of the first try, the best ones so far, and any text that they may replace.

    It says what is wrong with them, and never decides whether they are asked for again.
    """

    def __init__(self, choice: int, options: ReplyOptions, repairs: RepairLog) -> None:
        self._choice = choice
        self._tools = options.tools
        self._checks = options.call_checks
        self._repairs = repairs
        self.checker = ArgumentChecker(options.tools)
        self._retyper = Retyper()
        # These are the first try's calls, until better ones take their place.
        self._to_send: dict[int, HeldCall] = {}
        self.calls: list[HeldCall] = []  # the best so far
        self.sent: dict[int, HeldCall] = {}
        # The client gets this text only if no call takes its place.
        self._text: list[Event] = []
        self.markup = ""  # The part of that text in which calls could not be read.
        self.is_cut = False  # The output limit fell inside that markup.
        self.fault: Repair | None = None
        self.was_declined = False  # The model was told of the fault, and chose to answer.

    @property
    def awaits_a_call(self) -> bool:
        return Repair.REQUIRED_CALL in self._checks and not self._to_send

    @property
    def faulty(self) -> list[HeldCall]:
        return [call for call in self.calls if call.problems]

    def hold_text(self, events: list[Event]) -> None:
        self._text += events

    def add(self, fragments: Fragments, out: list[Event]) -> None:
        if not self.markup:
            self.release_text(out)
        for position, fragment in fragments:
            absorb(self._to_send, position, fragment)

    def add_unread(self, markup: str, meant: list[MeantCall], *, is_cut: bool) -> bool:
        """Returns whether they are taken as calls. One call that fills the limit would again."""
        calls = [HeldCall.of(each.name, each.arguments) for each in meant]
        for call, (_, arguments, written) in zip(calls, meant, strict=True):
            if arguments is None:
                call.problems = [
                    Problem(_CUT if is_cut and call is calls[-1] else _why_unread(written))
                ]
            else:
                self._check(call)
        if is_cut:
            read = [call for call in calls if call.arguments]
            distinct = [c for at, c in enumerate(read) if not any(map(c.is_like, read[:at]))]
            # A model that repeats its calls until the limit has nothing more to add.
            calls = distinct if len(distinct) < len(read) or not read else calls
        if calls:
            self.calls, self.markup, self.is_cut = calls, markup, is_cut
        return bool(calls)

    def judge(self, *, was_stopped: bool) -> None:
        """The backend has finished. `was_stopped` says that a limit or a filter ended it."""
        for call in self._to_send.values():
            self._check(call)
        self.calls += self._to_send.values()
        is_called = any(call.name in self._tools or "custom" in call.head for call in self.calls)
        may_ask = not was_stopped and len(self.calls) <= MOST_CALLS
        self.fault = None
        if Repair.REQUIRED_CALL in self._checks and not is_called and may_ask:
            self.calls = []
            self.fault = Repair.REQUIRED_CALL
        elif Repair.INVALID_CALL in self._checks and self.faulty and may_ask:
            self.fault = Repair.INVALID_CALL
        elif self.markup and not self.faulty:
            self._repairs.use(Repair.CALL_IN_TEXT)
            self._take_the_best()

    def _check(self, call: HeldCall) -> None:
        if call.name not in self._tools or "arguments" in call.head["function"]:
            return
        text = call.arguments.text
        if (values := jsonio.object_or_none(text)) is None:
            call.problems = [Problem(_why_unread(text))]
            return
        call.values = values
        call.problems = self.checker.problems(call.name, values, len(text)) or []
        schema = call.problems and self.checker.schema_of(call.name)
        if schema and Repair.ARGUMENT_TYPES in self._checks and not jsonio.is_too_deep(values):
            call.values = self._retyper.retyped(values, schema)
            left = self.checker.problems(call.name, call.values, len(text))
            call.problems = call.problems if left is None else left
            if not call.problems:
                call.arguments[:] = jsonio.dumps(call.values)
                call.was_retyped = True

    def offer(self, calls: list[HeldCall], *, is_an_answer: bool) -> bool:
        """A second try's calls replace the faulty ones. Returns whether no fault is left."""
        assert self.fault
        self.was_declined = is_an_answer
        offered = [call for call in calls[:MOST_CALLS] if call.name in self._tools]
        for call in offered:
            self._check(call)
        kept = [call for call in self.calls if not call.problems]
        fresh = [call for call in offered if not any(map(call.is_like, kept))]
        if len(fresh) >= len(self.faulty) and (self.is_cut or self.fault is Repair.REQUIRED_CALL):
            self.calls = kept + fresh
        else:
            self.calls = _replaced(self.calls, fresh)
        if self.faulty and self.fault is Repair.INVALID_CALL and not self.markup:
            self._take_those_put_right()
        if not self.calls or self.faulty:
            return False
        self._repairs.use(self.fault)
        self._take_the_best()
        return True

    def _take_those_put_right(self) -> None:
        for position, call in zip(list(self._to_send), self.calls, strict=True):
            if self._to_send[position].problems and not call.problems:
                self._to_send[position] = call
                self._repairs.use(Repair.INVALID_CALL)

    def _take_the_best(self) -> None:
        self._to_send = dict(enumerate(self.calls))
        self._text = []
        self.fault = None

    def release_text(self, out: list[Event]) -> None:
        out += self._text
        self._text = []

    def release(self, out: list[Event]) -> bool:
        """Gives the first try, unless a second has replaced it. Returns whether it has calls."""
        self.release_text(out)
        calls, self._to_send = self._to_send, {}
        self.sent |= calls
        self.calls, self.markup = [], ""
        for position, call in calls.items():
            out += (ToolCall(self._choice, position, each) for each in call.fragments())
            if call.was_retyped:
                self._repairs.use(Repair.ARGUMENT_TYPES)
        return bool(calls)


def _replaced(calls: list[HeldCall], fresh: list[HeldCall]) -> list[HeldCall]:
    """Each fresh call stands for the one that it is most like, and replaces a faulty one."""
    result = list(calls)
    faulty = {at for at, call in enumerate(calls) if call.problems}
    # A model that was asked for only the faulty calls may write the others again too.
    open_places = set(range(len(calls))) if len(fresh) > len(faulty) else faulty
    pairs = product(range(len(calls)), range(len(fresh)))
    unused = set(range(len(fresh)))

    def closeness(pair: tuple[int, int]) -> tuple[int, bool]:
        return calls[pair[0]].likeness(fresh[pair[1]]), bool(calls[pair[0]].problems)

    for old, new in sorted(pairs, key=closeness, reverse=True):
        if old in open_places and new in unused and calls[old].name == fresh[new].name:
            open_places.remove(old)
            unused.remove(new)
            if calls[old].problems:
                result[old] = replace(fresh[new], head=calls[old].head)
    return result
