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
    left_out: tuple[Trait, ...] = ()  # The template leaves these out without refusing the request.
    incurable: tuple[Trait, ...] = ()  # No repair brings these back.
    quirks: Quirks = ()  # Each applies only to requests with one of its traits.
    keeps_reasoning: bool = True  # It keeps the reasoning of the tool loop that is under way.
    keeps_earlier_reasoning: bool = True
    endings: Mapping[Situation, str] = field(default_factory=dict)  # Its prompts end with these.
    has_switch: bool = True  # Thinking can be switched off.
    reads_effort: bool = False  # Its prompt changes with the level of effort.
    # The switch changes the start of the prompt, so that the engine's cache is lost.
    switch_changes_start: bool = False
    frame: ThoughtFrame | None = (
        _USUAL_FRAME  # It is None if a continued prompt would leave the thought out.
    )

    def opens_thought(self, situation: Situation, families: tuple[Markers, ...]) -> bool:
        ending = self.endings.get(situation, "")
        return bool(ending) and any(ending.endswith(family.opens) for family in families)


UNKNOWN_TEMPLATE = Template()
