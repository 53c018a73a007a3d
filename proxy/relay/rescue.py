"""What to do about a choice that ended with reasoning and no answer."""

from dataclasses import dataclass

from proxy.config.schema import ReasoningSettings
from proxy.context.budget import requested_limit
from proxy.engines.base import Engine
from proxy.events import Event
from proxy.jsonio import Json
from proxy.reasoning.choice import Choice
from proxy.reasoning.json_answer import forces_format

# A smaller output limit marks a probe or a benchmark, which wants no answer.
_SMALLEST_REAL_LIMIT = 16
# A model that stopped inside its thinking takes the question as answered. Without this closing
# thought it goes on with a sign-off, such as "I hope this helps".
CLOSING_THOUGHT = "The user cannot see this, so I will now give the whole answer."


@dataclass(frozen=True, slots=True)
class FollowUp:
    choice: Choice
    first_finish: str | None
    # Close the think block and go on; otherwise ask again with thinking off.
    continues: bool

    @property
    def reasoning(self) -> str:
        """What the model is shown of its earlier thinking."""
        return f"{self.choice.reasoning}\n\n{CLOSING_THOUGHT}" if self.continues else ""


def plan_follow_up(
    choice: Choice, body: Json, settings: ReasoningSettings, engine: Engine
) -> FollowUp | None:
    limit = requested_limit(body)
    if (
        not choice.is_empty
        or settings.on_empty != "auto"
        or settings.mode == "raw"
        or choice.shows_reasoning_as_content
        or choice.finish_reason not in ("stop", "length", None)
        or choice.reasoning_is_the_json()
        or body.get("ignore_eos")
        or (limit is not None and limit < _SMALLEST_REAL_LIMIT)
    ):
        return None
    continues = (
        engine.continues_thinking
        and not choice.uses_markers  # the engine did not see a block, so it cannot close one
        and not forces_format(body)
        and not forces_tool_call(body)
        and body["messages"][-1].get("role") != "assistant"
    )
    return FollowUp(choice, choice.finish_reason, continues)


def forces_tool_call(body: Json) -> bool:
    return body.get("tool_choice") not in (None, "auto", "none")


def settle(choice: Choice, settings: ReasoningSettings, out: list[Event]) -> str | None:
    """No more requests will be made. Returns the action to count, if the choice was empty."""
    if choice.freed_calls:
        return "tool_call"
    if not choice.is_empty:
        return "follow_up" if choice.following_up else None
    if choice.shows_reasoning_as_content:
        return "promote"
    # Half a thought is no answer.
    stopped = choice.finish_reason in ("stop", None)
    wanted = settings.on_empty == "promote" or (settings.on_empty == "auto" and stopped)
    return "promote" if wanted and settings.mode != "raw" and choice.promote(out) else "keep"
