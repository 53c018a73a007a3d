"""What one Turnout tells another that stands in front of it.

Every field but a name has a default, and unknown fields are ignored, so that releases can differ.
"""

from functools import cached_property
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

PATH = "/v1/machine"

_Count = Annotated[int, Field(ge=0, lt=1 << 60)]
_Positive = Annotated[int, Field(gt=0, lt=1 << 60)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class Offer(_Part):
    """How one model stands on the machine."""

    name: str
    aliases: tuple[str, ...] = ()
    window: _Positive | None = None
    slots: _Positive | None = None
    size_bytes: _Count = 0
    capabilities: dict[str, bool] = Field(default_factory=dict)
    takes_longer_prompts: bool = False  # It may cut them, or give them to a fallback.
    reasoning_mode: str = "separate"  # The machine would show thoughts to this key in that way.
    continues_answers: bool = False
    continues_thinking: bool = False
    is_loaded: bool = False
    load_seconds: Annotated[float, Field(ge=0, le=1e6)] | None = None
    obstacle: str = ""  # This says why it could not serve a request now.
    free_vram_bytes: _Count | None = None
    # These leave out the requests of the Turnout that asks.
    running: _Count = 0
    waiting: _Count = 0
    via: tuple[str, ...] = ()  # A request could go on to the Turnouts with these ids.
    comes_back: bool = False  # The machine has it only from the Turnout that asks.


class CardPortion(_Part):
    name: str
    kind: str = "other"
    bytes: _Count = 0
    is_estimate: bool = False


class ReportedCard(_Part):
    name: str
    vendor: str = ""
    product: str | None = None
    free_bytes: _Count | None = None
    total_bytes: _Count | None = None
    reserve_bytes: _Count = 0
    unified: bool = False
    enabled: bool = True
    portions: tuple[CardPortion, ...] = ()


class MachineReport(_Part):
    turnout: str  # This is its id, which is new at each start.
    models: tuple[Offer, ...] = ()
    cards: tuple[ReportedCard, ...] = ()
    queued: _Count = 0
    is_starting: bool = False  # It has only just started, and some server has yet to answer it.

    @property
    def own_models(self) -> list[Offer]:
        return [each for each in self.models if not each.comes_back]

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """Has each model under its name and its aliases."""
        return {name: each for each in self.models for name in (each.name, *each.aliases)}
