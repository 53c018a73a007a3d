"""A chat request: the pipeline from an engine's reply to a client's, and its continuations."""

from dataclasses import replace

from proxy.context.budget import requested_limit, with_limit
from proxy.context.prompt import Prompt
from proxy.engines.base import Partial
from proxy.engines.failures import Cause, Failure
from proxy.events import Event, Extra, Usage, Writer
from proxy.fleet.catalog import Route, Target
from proxy.jsonio import Json, objects_in
from proxy.log import Hints
from proxy.reasoning.choice import Treatment
from proxy.reasoning.history import (
    is_continuation,
    remove_repeated_prefill,
    rewrite_history,
    without_empty_tail,
)
from proxy.reasoning.json_answer import asks_for_json, forces_format
from proxy.reasoning.splitter import stray_closer
from proxy.reasoning.thinking import AS_IT_LIKES, OFF, wanted_thinking
from proxy.reasoning.trapped_calls import declared_tools
from proxy.relay import rescue
from proxy.relay.call import Call
from proxy.relay.channel import Channel
from proxy.relay.chat_reader import ChatReader
from proxy.relay.job import Job, broken, payload_of
from proxy.relay.meter import Meter
from proxy.relay.sse import DONE, Frame
from proxy.relay.steps import Progress
from proxy.relay.transcript import Transcript

_USUAL_KEYS = frozenset(
    ("id", "object", "created", "model", "system_fingerprint", "usage", "service_tier")
)


class ChatJob(Job):
    def __init__(
        self, call: Call, route: Route, channel: Channel, meter: Meter, writer: Writer, hints: Hints
    ) -> None:
        super().__init__(call, route, channel, meter)
        self._writer = writer
        self._hints = hints
        self._settings = settings = call.reasoning.over(route.settings.reasoning)
        self._thinking = wanted_thinking(self.body, settings)
        self.messages = without_empty_tail(self.body)
        self._treatment = Treatment(
            settings.mode,
            settings.markers,
            opened=settings.opened
            and not self._thinking.off
            and not is_continuation(self.messages),
            tools=declared_tools(self.body),
            wants_json=asks_for_json(self.body),
        )
        self._delivered = False
        self._begin()

    def restart(self) -> None:
        if self.is_continuing:
            self._prompts.clear()
        self._begin()

    def _begin(self) -> None:
        self._transcript = Transcript(self._treatment)
        self._held: list[Event] = []  # a whole reply's events, until all attempts are done
        self._envelope: Json = {}
        self._planned: list[rescue.FollowUp] = []
        self._follow_up: rescue.FollowUp | None = None
        self._resuming = False
        self._spent = 0  # output tokens of the attempts that broke off

    # What to send

    def body_for(self, target: Target) -> Json:
        return self._continued(self._opening_body(target), target)

    def _make_prompt(self, target: Target) -> Prompt:
        return Prompt(self.body_for(target), self.route.settings.context, is_chat=True)

    def _opening_body(self, target: Target) -> Json:
        """The request as it is before any partial reply is added to it."""
        engine = target.backend.engine
        body = super().body_for(target)
        body["messages"] = rewrite_history(self.messages, self._settings, engine.history_field)
        if self.streamed:
            body["stream_options"] = self.stream_options_for(target)
        else:
            body.pop("stream", None)
        thinking = OFF if self._follow_up and not self._follow_up.continues else self._thinking
        if thinking is not AS_IT_LIKES:
            engine.apply_thinking(body, thinking, target.facts)
        if self._follow_up:
            body.pop("n", None)
        return body

    def _continued(self, body: Json, target: Target) -> Json:
        if self._resuming and not self.why_unsuitable(target):
            limit = self._output_limit()
            left = None if limit is None else max(limit - self._spent, 1)
            return with_limit(target.backend.engine.continuation(body, self._partial()), left, None)
        if self._follow_up and self._follow_up.continues and not self._resuming:
            partial = Partial(self._follow_up.reasoning, "")
            return target.backend.engine.continuation(body, partial)
        return body

    def _output_limit(self) -> int | None:
        limits = (requested_limit(self.body), self.route.settings.context.max_output)
        return min((limit for limit in limits if limit is not None), default=None)

    def _partial(self) -> Partial:
        """Untrimmed where possible, since the model goes on from the very last character."""
        (choice,) = self._transcript.choices.values()
        if self._follow_up:
            answer = choice.answer if choice.uses_markers else choice.written_content.text
            return Partial(self._follow_up.reasoning, answer)
        if choice.uses_markers:
            return Partial(choice.reasoning, choice.answer)
        reasoning, answer = choice.written_reasoning.text, choice.written_content.text
        return Partial(reasoning, answer, still_thinking=not answer)

    def why_unsuitable(self, target: Target) -> str | None:
        if not self._resuming:
            return None
        engine, wish = target.backend.engine, self.route.settings.resume
        able = (
            engine.continues_thinking
            if self._partial().still_thinking
            else engine.continues_answers
        )
        if able and (engine.resumes_by_default if wish is None else wish):
            return None
        return "it cannot continue this reply"

    # Reading the reply

    def begin_attempt(self, target: Target) -> None:
        super().begin_attempt(target)
        self._engine = target.backend.engine
        as_choice = self._follow_up.choice.index if self._follow_up else None
        self._reader = ChatReader(raw=self._settings.mode == "raw", as_choice=as_choice)
        if self._thinking.budget and not self._engine.has_budget:
            self._hints.give(
                f"backend {target.backend.name} ({self._engine.name}) has no thinking budget, "
                "so `budget` does nothing there; `thinking: off` does work"
            )

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def read_frame(self, frame: Frame) -> None:
        if frame.data == DONE:
            return
        chunk = payload_of(frame.data, is_error_frame=frame.event == b"error")
        choices = objects_in(chunk.pop("choices", None))
        if choices and "message" in choices[0] and "delta" not in choices[0]:
            raise broken("it sent a whole reply in place of a stream")
        transcript = self._transcript
        out: list[Event] = []
        advanced = transcript.add(self._reader.read(choices, whole=False), out)
        if advanced:
            self.has_output = True
            self.meter.delta(advanced, reasoning=transcript.thinking)
        if "usage" in chunk:
            self.note_usage(chunk["usage"], thinking=bool(advanced) and transcript.thinking)
        self._envelope = chunk
        if out and (type(out[-1]) is not Extra or _says_something(out)):
            self._delivered = True
            self.channel.put(self._writer.write(out, chunk))
        elif not advanced and not transcript.is_complete and _has_news(chunk):
            self.channel.put(self._writer.write([], chunk))

    def read_whole(self, data: bytes) -> None:
        reply = payload_of(data)
        choices = objects_in(reply.pop("choices", None))
        if not choices:
            raise broken("its reply has no choices")
        if self._engine.repeats_prefill and self._settings.mode != "raw":
            remove_repeated_prefill(choices, self.messages)
        self._transcript.add(self._reader.read(choices, whole=True), self._held)
        self._envelope = self._envelope or reply
        self.note_usage(reply.get("usage"))
        if self.usage and not self.usage.reasoning and not self._follow_up:
            self._apportion_reasoning(self.usage.completion)

    def _apportion_reasoning(self, output: int) -> None:
        """Most engines do not say how many tokens were thinking, so go by the share of text."""
        choices = self._transcript.choices.values()
        if reasoning := sum(len(choice.reasoning) for choice in choices):
            total = reasoning + sum(len(choice.answer) for choice in choices)
            self.meter.catch_up(output, round(output * reasoning / total))

    @property
    def is_complete(self) -> bool:
        return self.may_end and len(self._transcript.choices) >= self.choices_asked

    @property
    def may_end(self) -> bool:
        return self._transcript.is_complete

    def end_attempt(self, failure: Failure | None) -> None:
        if failure is None:
            self._transcript.add_usage(self.usage)
            self._end_choices()
        elif self.has_output:
            self._spent += self.meter.attempt_output
            self._transcript.add_usage(_usage(0, self.meter.attempt_output))
        follow_up = self._follow_up
        if follow_up and not follow_up.choice.has_answer:
            follow_up.choice.finished = True
            follow_up.choice.finish_reason = follow_up.first_finish
            refused = failure and failure.cause in (Cause.OVERFLOW, Cause.MISTAKE)
            if refused and follow_up.continues:
                self._planned.insert(0, replace(follow_up, continues=False))

    def _end_choices(self) -> None:
        out: list[Event] = []
        for choice in self._transcript.choices.values():
            choice.end_attempt(out)
            if not choice.has_reasoning:
                self._hint_at_stray_marker(choice.answer)
            elif self._follow_up is None:
                body = {**self.body, "messages": self.messages}
                if plan := rescue.plan_follow_up(choice, body, self._settings, self._engine):
                    self._planned.append(plan)
        self._send(out)

    def _hint_at_stray_marker(self, answer: str) -> None:
        if self._settings.opened or self._settings.mode == "raw" or self._thinking.off:
            return
        if closer := stray_closer(answer, self._settings.markers):
            self._hints.give(
                f"model {self.route.name} wrote {closer} with no opening marker. If its "
                "template opens the block, set `reasoning: {opened: true}` on the model"
            )

    def _send(self, events: list[Event]) -> None:
        if not self.streamed:
            self._held += events
        elif events:
            self._delivered = True
            self.channel.put(self._writer.write(events, {}))

    # What happens next

    @property
    def is_continuing(self) -> bool:
        return self._resuming or self._follow_up is not None

    def progress(self, failure: Failure | None) -> Progress:
        follow_up = self._follow_up
        return Progress(
            delivered=self._delivered,
            resumable=failure is not None and self._can_resume(),
            wants_follow_up=bool(self._planned),
            only_rescue_lost=follow_up is not None and not follow_up.choice.has_answer,
        )

    def _can_resume(self) -> bool:
        choices, limit = list(self._transcript.choices.values()), self._output_limit()
        return (
            len(choices) == 1
            and self.choices_asked == 1
            and not choices[0].has_calls
            and (choices[0].has_answer or not choices[0].uses_markers)
            and not forces_format(self.body)
            and not rescue.forces_tool_call(self.body)
            and not is_continuation(self.messages)
            and (limit is None or self._spent < limit)
        )

    def follow_up(self) -> None:
        self._follow_up = self._planned.pop(0)
        self.meter.notes["empty_reply"] = "follow_up"  # even if it is never finished
        choice = self._follow_up.choice
        # A template that opens the block by itself may have no switch to stop that.
        choice.start_follow_up(
            rescue.CLOSING_THOUGHT, may_be_open=self._treatment.opened and choice.uses_markers
        )
        self._resuming, self._spent = False, 0
        self._prompts.clear()

    def resume(self) -> None:
        self._resuming = True
        self._prompts.clear()

    def prompt_before_break(self, target: Target) -> Prompt | None:
        if not self._resuming:
            return None
        return Prompt(self._opening_body(target), self.route.settings.context, is_chat=True)

    def account_for_break(self, opening: int, continued: int | None) -> None:
        """A broken stream reports no usage, but its prompt and its text can still be counted."""
        if self._follow_up is None:
            self._spent = max(self._spent, (continued or 0) - opening)
            self._transcript.usage = _usage(opening, self._spent)
            self.meter.prompt(opening)
            self._prompts.clear()

    def finish(self) -> None:
        out: list[Event] = []
        transcript = self._transcript
        for choice in transcript.choices.values():
            if action := rescue.settle(choice, self._settings, out):
                self.meter.empty_reply(action)
        transcript.close(out)
        if self.streamed:
            self.channel.put(self._writer.end(out, self._envelope, transcript.usage))
        else:
            self.channel.put(self._writer.whole(self._held + out, self._envelope, transcript.usage))

    def abandon(self) -> None:
        if self._delivered:
            out: list[Event] = []
            for choice in self._transcript.choices.values():
                choice.break_off(out)
            self._send(out)


def _says_something(events: list[Event]) -> bool:
    return any(not isinstance(event, Extra) or not event.says_nothing for event in events)


def _usage(prompt: int, output: int) -> Usage:
    return Usage.read({"prompt_tokens": prompt}).plus_output(output)


def _has_news(envelope: Json) -> bool:
    """Whether a chunk with no output still says something, as llama.cpp's progress reports do."""
    return any(envelope[key] is not None for key in envelope.keys() - _USUAL_KEYS)
