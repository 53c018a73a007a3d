"""What is known of one chat template."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.chat.repairs.table import Quirks
from proxy.chat.repairs.traits import Trait
from proxy.config.marker_families import Markers


class Situation(NamedTuple):
    """What decides how a template ends its prompt."""

    thinking: bool | None  # None leaves the switch to the server.
    after_a_result: bool = False


class ThoughtFrame(NamedTuple):
    """What an engine writes around a thought that it is given to go on from."""

    lost_opening: str = ""  # The first prompt ended with this, and a continued one leaves it out.
    ends_the_line: bool = False  # It puts a line break before the closing marker.

    def around(self, thought: str, *, closed: bool) -> str:
        """The text to hand over, so that the prompt holds exactly this thought."""
        if not thought.startswith(self.lost_opening):
            thought = self.lost_opening + thought
        return thought.removesuffix("\n") if closed and self.ends_the_line else thought


_USUAL_FRAME = ThoughtFrame()


@dataclass(frozen=True)
class Template:
    """The defaults stand for a template that could not be examined."""

    is_examined: bool = False
    left_out: tuple[Trait, ...] = ()  # with no refusal
    incurable: tuple[Trait, ...] = ()  # those of them that no repair brings back
    quirks: Quirks = ()  # Each applies only to requests with one of its traits.
    keeps_reasoning: bool = True  # of the tool loop that is under way
    keeps_earlier_reasoning: bool = True
    endings: Mapping[Situation, str] = field(default_factory=dict)  # of its prompts
    has_switch: bool = True  # for thinking
    switch_changes_start: bool = False  # of the prompt, so that the engine's cache is lost
    frame: ThoughtFrame | None = (
        _USUAL_FRAME  # None if a continued prompt would leave the thought out
    )

    def opens_thought(self, situation: Situation, families: tuple[Markers, ...]) -> bool:
        ending = self.endings.get(situation, "")
        return bool(ending) and any(ending.endswith(family.opens) for family in families)


UNKNOWN_TEMPLATE = Template()
