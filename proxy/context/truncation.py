"""The ways to shorten a conversation, from the mildest to the most severe."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

from proxy.config.model_settings import ContextSettings
from proxy.context.estimate import measure
from proxy.context.prompt import Prompt
from proxy.core.jsonio import Json

_KEPT_ROLES = ("system", "developer")
_STEPS_PER_WINDOW = 4


def _droppable_units(messages: list[Json]) -> Iterator[list[int]]:
    """Earlier turns, each from one user message to the next; then the latest turn's steps.

    A step is an assistant message with the tool results that answer it. The last step stays,
    since the model is about to respond to it.
    """
    roles = [message.get("role") for message in messages]
    # A user message between a call and its result does not begin a turn.
    users = [
        n for n, role in enumerate(roles) if role == "user" and roles[n + 1 : n + 2] != ["tool"]
    ]
    latest = users[-1] if users else -1
    steps = [n for n in range(latest + 1, len(roles)) if roles[n] == "assistant"]
    for start, end in (*pairwise([0, *users]), *pairwise(steps)):
        yield [n for n in range(start, end) if roles[n] not in _KEPT_ROLES]


def cuts(messages: list[Json], cap: int, settings: ContextSettings) -> list[int]:
    """How many messages each cut drops.

    Cuts lie about a quarter of the window apart, measured from the start of the conversation.
    They do not move as it grows, so later turns get the same prefix and find the cache warm.
    """
    found = []
    dropped = 0
    since_cut = 0.0
    for positions in _droppable_units(messages):
        dropped += len(positions)
        prompt = Prompt({"messages": [messages[n] for n in positions]}, settings, is_chat=True)
        since_cut += sum(measure(prompt.text())) + prompt.media_tokens() + len(positions)
        if since_cut >= cap / _STEPS_PER_WINDOW:
            found.append(dropped)
            since_cut = 0
    return [*found, dropped] if since_cut else found


def shortened(messages: list[Json], dropped: int) -> list[Json]:
    cut = set(islice(chain.from_iterable(_droppable_units(messages)), dropped))
    return [message for position, message in enumerate(messages) if position not in cut]
