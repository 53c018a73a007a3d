"""What a model can do."""

import re
from collections.abc import Mapping
from enum import StrEnum


class Capability(StrEnum):
    TOOLS = "tools"
    VISION = "vision"
    AUDIO = "audio"
    THINKING = "thinking"
    EMBEDDING = "embedding"
    INFILL = "infill"
    # These are for routing alone.
    COMPLETION = "completion"
    LLAMACPP_ROUTES = "llama.cpp's routes"


Capabilities = Mapping[Capability, bool]  # what is unknown is absent
PUBLISHED = tuple(Capability)[:6]

_WRITES_THOUGHTS = re.compile(r"enable_thinking|<think>|\[THINK\]|reasoning_content|<\|channel")


def known(**told: object) -> dict[Capability, bool]:
    return {Capability(name): each for name, each in told.items() if isinstance(each, bool)}


def shown_by_template(template: str) -> dict[Capability, bool]:
    """A model can think or call tools with no help from its template, so nothing is ruled out."""
    return known(
        tools="tools" in template or None, thinking=bool(_WRITES_THOUGHTS.search(template)) or None
    )
