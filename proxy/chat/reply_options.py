"""What the config and the request together ask of a reply, and allow to be done to it."""

from dataclasses import dataclass, field

from proxy.chat.calls.declared import Tools
from proxy.config.marker_families import Markers
from proxy.config.model_settings import Mode
from proxy.config.repair_names import ALL_REPAIRS, Repair


@dataclass(slots=True)
class ReplyOptions:
    mode: Mode = "separate"
    markers: tuple[Markers, ...] = ()
    on_empty: str = "auto"
    may_follow_up: bool = False  # A reply with no answer may be asked for again.
    tools: Tools = field(default_factory=dict)
    # These repairs of its calls apply to this request. With any, calls are held to be checked.
    call_checks: frozenset[Repair] = frozenset()
    wants_json: bool = False
    may_be_blank: bool = False  # It continues a message, which may have been complete.
    resumes: bool = False  # It goes on with a reply that broke off at another machine.
    is_mended: bool = False  # Another Turnout has checked it already.
    stops_loops: bool = False
    repairs: frozenset[Repair] = ALL_REPAIRS


class RepairLog:
    """The repairs that may be made to a choice, and those made since the reply last asked."""

    def __init__(self, allowed: frozenset[Repair]) -> None:
        self._allowed = allowed
        self._made: list[Repair] = []

    def use(self, repair: Repair) -> bool:
        """Whether it is allowed, in which case it is noted as made."""
        if repair in self._allowed:
            self._made.append(repair)
        return repair in self._allowed

    def take(self) -> list[Repair]:
        made = self._made
        self._made = []
        return made
