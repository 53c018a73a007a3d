"""What the client has been sent so far, across every attempt that adds to it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from proxy.chat.answer_check import Suspicion
from proxy.chat.choice import Choice
from proxy.chat.events import (
    ChatReader,
    Event,
    Extra,
    Finish,
    Reasoning,
    Text,
    ToolCall,
    Usage,
    Writer,
)
from proxy.chat.history import remove_repeated_prefill, texts_of
from proxy.chat.rescue import is_thanks
from proxy.chat.splitter import stray_closer
from proxy.chat.templates.facts import Situation
from proxy.config.repair_names import Repair
from proxy.context.inputs import Input
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in
from proxy.engines.failures import Failed, broken, failure_from_payload
from proxy.relay.draft import Draft
from proxy.relay.record import Action, Attempt, Ending, FollowUp
from proxy.upstream.sse import DONE, Frame

_USUAL_KEYS = frozenset(
    ("id", "object", "created", "model", "system_fingerprint", "usage", "service_tier")
)
_REPAIRED = "x-turnout-repaired"
# A message can also answer in these fields.
_ANSWER_FIELDS = ("function_call", "refusal", "audio", "content")


class Outlet(Protocol):
    """The way to the client."""

    headers: dict[str, str]
    sending: bool

    def stream_events(self, heartbeat: Callable[[], bytes]) -> None: ...

    def put(self, data: bytes) -> None: ...

    async def flush(self) -> None: ...


def is_error(payload: Json, event: bytes) -> bool:
    return event == b"error" or bool(payload.get("error")) or payload.get("object") == "error"


def payload_of(data: bytes, event: bytes = b"") -> Json:
    payload = jsonio.object_or_none(data)
    if payload is None and event == b"error":
        payload = {"error": data.decode(errors="replace")}
    if payload is None:
        what = "an HTML page" if data.lstrip().startswith(b"<") else "something unreadable"
        raise broken(f"it sent {what} in place of JSON")
    if is_error(payload, event):
        raise Failed(failure_from_payload(payload))
    return payload


class Reply(ABC):
    def __init__(self, outlet: Outlet) -> None:
        self.outlet = outlet
        self.delivered = False  # The client has output, which cannot be taken back.
        self.choices: dict[int, Choice] = {}  # Only a chat has these.
        # The output of each choice, if the latest attempt gave several in one whole reply.
        self.outputs: list[Input] = []

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        self._draft = draft
        self._attempt = attempt
        self.outputs = []
        self.outlet.headers["x-turnout-backend"] = attempt.target.backend.name
        if draft.step.action is Action.BEGIN:
            self.outlet.headers.pop(_REPAIRED, None)
        if draft.request.streamed:
            self.outlet.stream_events(self.heartbeat)

    def note_repairs(self, repairs: list[Repair]) -> None:
        headers = self.outlet.headers
        self._attempt.repairs = tuple(dict.fromkeys([*self._attempt.repairs, *repairs]))
        told = headers[_REPAIRED].split(", ") if _REPAIRED in headers else []
        headers[_REPAIRED] = ", ".join(dict.fromkeys([*told, *repairs]))

    def _note_outputs(self, choices: list[Json]) -> None:
        if len(choices) < 2:
            return
        for choice in choices:
            if choice.get("finish_reason") == "length" and self._attempt.limit:
                self.outputs.append(Input("", self._attempt.limit))
            else:
                texts = texts_of(as_object(choice.get("message")))
                self.outputs.append(Input(str(choice.get("text") or "".join(texts))))

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    @abstractmethod
    def read_frame(self, frame: Frame) -> bool:
        """Returns whether it held any output. Each `read_` method can raise Failed."""

    @abstractmethod
    def read_whole(self, data: bytes) -> None: ...

    def read_bytes(self, data: bytes, headers: dict[bytes, bytes]) -> None:
        raise NotImplementedError

    @property
    def may_end(self) -> bool:
        """Whether a clean end is no fault. An engine may give fewer choices than were asked for."""
        return self.delivered

    @property
    def is_complete(self) -> bool:
        """Whether every choice that was asked for is finished, so that a break loses nothing."""
        return False

    def end_attempt(self) -> None:
        return

    def finish(self, usage: Usage | None) -> Ending:
        """Put the end of the reply on the outlet."""
        return Ending()

    def abandon(self) -> None:
        """The reply ends in an error: hand over any text that was still held back."""
        return


class ChatReply(Reply):
    """An engine's completion is read into events, and an API's writer turns those into bytes."""

    def __init__(self, outlet: Outlet, writer: Writer) -> None:
        super().__init__(outlet)
        self._writer = writer

    def begin_attempt(self, draft: Draft, attempt: Attempt) -> None:
        super().begin_attempt(draft, attempt)
        step = draft.step
        if step.action is Action.BEGIN:
            self.choices = {}
            self._options = draft.reply_options()
            self._held: list[Event] = []  # a whole reply's events, until all attempts are done
            self._envelope: Json = {}
            self._was_opened = False
        elif step.action is Action.FOLLOW_UP and step.follow_up:
            self._start_follow_up(step.follow_up)
        is_raw = self._options.mode == "raw"
        tools = self._options.tools
        as_choice = step.follow_up.choice if step.follow_up else None
        self._reader = ChatReader(raw=is_raw, tools=tools, as_choice=as_choice)

    def _start_follow_up(self, follow_up: FollowUp) -> None:
        target = self._attempt.target
        markers = self._options.markers
        may_open = self._was_opened and not (follow_up.thinks or target.replies.splits_reasoning)
        suspicion = Suspicion.CONTINUED if follow_up.thinks else Suspicion.AFRESH
        if may_open and not target.template.is_examined:
            suspicion = Suspicion.MAY_THINK
        self.choices[follow_up.choice].start_follow_up(
            suspicion,
            opened=may_open and target.template.opens_thought(Situation(False), markers),
            last_chance=follow_up.is_last,
            was_thanked=is_thanks(self._draft.messages[-1]),
        )

    def _new_choice(self, index: int) -> Choice:
        """A choice is made at its first output, by when the target's template has been examined."""
        draft = self._draft
        target = self._attempt.target
        self._was_opened = draft.is_opened_on(target)
        budget = draft.thinking.budget if target.engine.has_budget else None
        return Choice(index, self._options, opened=self._was_opened, budget=budget)

    def heartbeat(self) -> bytes:
        return self._writer.heartbeat()

    def read_frame(self, frame: Frame) -> bool:
        if frame.data == DONE:
            return False
        chunk = payload_of(frame.data, frame.event)
        attempt = self._attempt
        choices = objects_in(chunk.pop("choices", None))
        if choices and "message" in choices[0] and "delta" not in choices[0]:
            raise broken("it sent a whole reply in place of a stream")
        out: list[Event] = []
        advanced = self._add(self._reader.read(choices, whole=False), out)
        thinking = bool(advanced) and not advanced[-1].is_answering
        if advanced:
            attempt.add_output(len(advanced), thinking=thinking)
        attempt.add_figures(chunk, thinking)
        self._envelope = chunk
        if out and (type(out[-1]) is not Extra or _says_something(out)):
            self.delivered = True
            self.outlet.put(self._writer.write(out, chunk))
        elif not advanced and not self.may_end and _has_news(chunk):
            self.outlet.put(self._writer.write([], chunk))
        return bool(advanced)

    def read_whole(self, data: bytes) -> None:
        reply = payload_of(data)
        attempt = self._attempt
        choices = objects_in(reply.pop("choices", None))
        if not choices:
            raise broken("its reply has no choices")
        if attempt.target.engine.repeats_prefill and self._options.mode != "raw":
            remove_repeated_prefill(choices, self._draft.messages_sent_to(attempt.target))
        self._note_outputs(choices)
        self._add(self._reader.read(choices, whole=True), self._held)
        self._envelope = self._envelope or reply
        attempt.add_figures(reply, self._share_of_thinking())

    def _share_of_thinking(self) -> float:
        """It goes by the length of the text. A follow-up's thinking is dropped."""
        reasoning = 0
        for choice in self.choices.values():
            reasoning += len(choice.reasoning)
        if not reasoning or self._attempt.step.follow_up:
            return 0
        return reasoning / (reasoning + sum(len(each.answer) for each in self.choices.values()))

    def _add(self, events: list[Event], out: list[Event]) -> list[Choice]:
        """Append to `out` what the client should get. Returns the choices that got output."""
        advanced: list[Choice] = []
        for event in events:
            choice = self.choices.get(event.choice)
            if choice is None:
                choice = self.choices[event.choice] = self._new_choice(event.choice)
            if choice.stopped:  # Other choices are still being written.
                continue
            if type(event) is Text:
                choice.add_content(event.text, out)
            elif type(event) is Extra:
                out.append(event)
                if not event.of_message or not any(map(event.of_message.get, _ANSWER_FIELDS)):
                    continue
                choice.has_calls = True
            elif type(event) is Reasoning:
                choice.add_reasoning(event.text, out)
                self._attempt.had_reasoning_field = True
            elif type(event) is ToolCall:
                if choice.has_calls or not event.says_nothing:
                    choice.add_call(event.position, event.fragment, out)
                    self._collect_repairs(choice)
                if event.says_nothing:
                    continue
            elif type(event) is Finish:
                choice.finish = event
                continue
            if not advanced or advanced[-1] is not choice:
                advanced.append(choice)
            if choice.stopped:
                self._attempt.stopped = choice.stopped
        return advanced

    def _collect_repairs(self, choice: Choice) -> None:
        if made := choice.repairs.take():
            self.note_repairs(made)

    @property
    def may_end(self) -> bool:
        return bool(self.choices) and all(choice.finish for choice in self.choices.values())

    @property
    def is_complete(self) -> bool:
        return self.may_end and len(self.choices) >= self._draft.choices_asked

    def end_attempt(self) -> None:
        attempt = self._attempt
        out: list[Event] = []
        if attempt.setback is None:
            is_alone = len(self.choices) == 1 or attempt.step.follow_up is not None
            at_limit = is_alone and attempt.output >= (attempt.limit or math.inf)
            for choice in self.choices.values():
                if not attempt.step.follow_up or attempt.step.follow_up.choice == choice.index:
                    choice.end_attempt(out, at_limit=at_limit)
                    attempt.stopped = attempt.stopped or choice.stopped
                self._collect_repairs(choice)
            self._send(out)
            if attempt.step.action is Action.BEGIN and not attempt.target.template.is_examined:
                first = next(iter(self.choices.values()), None)
                attempt.thought_was_opened = first.shows_opened_thought() if first else None
        if attempt.step.follow_up:
            self.choices[attempt.step.follow_up.choice].end_follow_up()

    def _send(self, events: list[Event]) -> None:
        if events and self._draft.request.streamed:
            self.delivered = True
            self.outlet.put(self._writer.write(events, {}))
        else:
            self._held += events

    def finish(self, usage: Usage | None) -> Ending:
        out: list[Event] = []
        choices = [choice for _, choice in sorted(self.choices.items())]
        rescues = [choice.settle(self._draft.reasoning.on_empty, out) for choice in choices]
        for choice in choices:
            choice.close(out)
            out.append(choice.finish or Finish(choice.index, None))
        if self._draft.request.streamed:
            self.outlet.put(self._writer.end(out, self._envelope, usage))
        else:
            self.outlet.put(self._writer.whole(self._held + out, self._envelope, usage))
        return Ending(
            choices[0].finish_reason, tuple(filter(None, rescues)), self._hint(choices[0])
        )

    def _hint(self, choice: Choice) -> str | None:
        draft = self._draft
        target = self._attempt.target
        if draft.thinking.budget and not target.engine.has_budget:
            return (
                f"backend {target.backend.name} ({target.engine.name}) has no thinking budget, "
                "so `budget` does nothing there; `thinking: off` does work"
            )
        settings = draft.reasoning
        if choice.has_reasoning or settings.opened or settings.mode == "raw" or draft.thinking.off:
            return None
        closer = stray_closer(choice.answer, settings.markers)
        return closer and (
            f"model {draft.model.name} wrote {closer} with no opening marker. If that keeps "
            "happening, set `reasoning: {opened: true}` on the model"
        )

    def abandon(self) -> None:
        if self.delivered:
            out: list[Event] = []
            for choice in self.choices.values():
                choice.break_off(out)
            self._send(out)


def _says_something(events: list[Event]) -> bool:
    return any(not isinstance(event, Extra) or not event.says_nothing for event in events)


def _has_news(envelope: Json) -> bool:
    """Whether a chunk with no output still says something, as llama.cpp's progress reports do."""
    return any(envelope[key] is not None for key in envelope.keys() - _USUAL_KEYS)
