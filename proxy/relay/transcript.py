"""A chat reply so far, across every attempt that adds to it."""

from proxy.events import Event, Extra, Finish, Reasoning, Text, ToolCall, Usage
from proxy.jsonio import Json
from proxy.reasoning.choice import Choice, Treatment

# Other ways for a message to answer.
_ANSWER_FIELDS = ("function_call", "refusal", "audio", "content")


class Transcript:
    def __init__(self, treatment: Treatment) -> None:
        self._treatment = treatment
        self._finish_extras: dict[int, Json] = {}
        self.choices: dict[int, Choice] = {}
        self.usage: Usage | None = None
        self.thinking = False  # whether the latest token was part of the reasoning

    @property
    def is_complete(self) -> bool:
        """An engine may give fewer choices than were asked for, so only those seen count."""
        for choice in self.choices.values():
            if not choice.finished:
                return False
        return bool(self.choices)

    def add(self, events: list[Event], out: list[Event]) -> int:
        """Append to `out` what the client should get. Returns how many choices got output."""
        advanced: Choice | None = None
        count = 0
        for event in events:
            choice = self.choices.get(event.choice)
            if choice is None:
                choice = self.choices[event.choice] = Choice(event.choice, self._treatment)
            if type(event) is Text:
                choice.add_content(event.text, out)
            elif type(event) is Extra:
                out.append(event)
                if event.of_message and any(map(event.of_message.get, _ANSWER_FIELDS)):
                    choice.has_calls = True
                continue
            elif type(event) is Reasoning:
                choice.add_reasoning(event.text, out)
            elif type(event) is ToolCall:
                choice.add_call(event.position, event.fragment, out)
            elif type(event) is Finish:
                choice.finished, choice.finish_reason = True, event.reason
                self._finish_extras[choice.index] = event.extra
                continue
            count += choice is not advanced
            advanced = choice
        if advanced:
            self.thinking = not advanced.has_answer
        return count

    def add_usage(self, usage: Usage | None) -> None:
        """The first attempt brings the prompt; later ones add only their output."""
        if usage:
            more = (usage.completion, usage.reasoning)
            self.usage = self.usage.plus_output(*more) if self.usage else usage

    def close(self, out: list[Event]) -> None:
        for index, choice in sorted(self.choices.items()):
            choice.close(out)
            out.append(Finish(index, choice.finish_reason, self._finish_extras.get(index, {})))
