"""What happened to one request. It grows while the request runs, and is reported once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from time import monotonic, time
from typing import NamedTuple

from proxy.chat.events import Usage
from proxy.chat.repairs.table import Quirks
from proxy.chat.stops import Stop
from proxy.config.capabilities import Capability
from proxy.config.repair_names import Repair
from proxy.config.schema import ANONYMOUS
from proxy.core.errors import UNKNOWN_MODEL, ApiError
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.engines.base import Partial
from proxy.engines.failures import Cause, Failure
from proxy.fleet.catalog import Model, Target
from proxy.prediction.model_stats import MOST_TOKENS
from proxy.prediction.target_stats import Outcome, Sample
from proxy.relay.cache_privacy import hide_cache_beyond
from proxy.relay.capture import Capture
from proxy.relay.reread import Reread
from proxy.scheduling.wait import Wait

_LEAST_TIME = 1e-6
# Templates' errors come with any status.
_REFUSALS = (Cause.MISTAKE, Cause.ERROR, Cause.DECLINED)


class Action(Enum):
    BEGIN = auto()  # Send the request, for the first time or again, wherever there is a slot.
    FOLLOW_UP = auto()  # Ask again for one choice.
    RESUME = auto()  # Go on from what the client has, wherever there is a slot.
    FINISH = auto()
    FAIL = auto()


class Purpose(StrEnum):
    """Why a choice is asked for again."""

    EMPTY_REPLY = auto()
    BUDGET = auto()
    INVALID_CALL = auto()
    REQUIRED_CALL = auto()


class FollowUp(NamedTuple):
    """Which choice is asked for again, and how. Its step holds any text to go on from."""

    choice: int
    purpose: Purpose
    thinks: bool  # Otherwise thinking is switched off.
    is_last: bool = True  # No other way of asking comes after it.
    messages: tuple[Json, ...] = ()  # These follow the conversation.
    response_format: Json | None = None

    @property
    def is_for_a_call(self) -> bool:
        return self.purpose in (Purpose.INVALID_CALL, Purpose.REQUIRED_CALL)


class Step(NamedTuple):
    """What to do next."""

    action: Action
    follow_up: FollowUp | None = None  # It stays when a follow-up is resumed.
    partial: Partial | None = None  # The reply goes on from this text.
    spent: int = 0  # The attempts that broke off had written this many tokens.
    keeps_lease: bool = False
    # These are tried on that lease's target, in place of those that it is known for.
    quirks: Quirks = ()
    is_mended: bool = False  # It repeats a step that was refused, with one more repair.
    is_whole: bool = False  # A whole reply is not fetched as a stream, even to keep a budget.
    ruled_out: tuple["Attempt", ...] = ()  # Their targets are not asked again.


@dataclass(eq=False, slots=True)
class Attempt:
    """One body sent to one target, and what came of it.

    It holds facts, and no verdict on what should follow. Times are on the monotonic clock.
    """

    step: Step
    model: Model
    target: Target
    dropped: int  # messages that were cut
    runs_the_model: bool = True
    on_first_token: Callable[[], None] | None = None
    began: float = field(default_factory=monotonic)
    ended: float = 0.0
    waking: float = 0.0  # A server that loads by itself took this many seconds to do so.
    queued: float = 0.0  # Another Turnout had it wait for this many seconds.
    # So many seconds say nothing of its engine's speed. They went on examining its template, on
    # stopping a reading ahead, or on waiting at another Turnout.
    delayed: float = 0.0
    progress: tuple[int, int] | None = None  # It has read so many of so many prompt tokens.
    hides_progress: bool = False  # Turnout asked for those reports, and the client did not.
    requested_limit: int | None = None
    limit: int | None = None
    prompt: int = 0  # tokens, as an engine counted them
    cached: int = 0
    guessed_prompt: int = 0
    guessed_output: int = 0
    own_cached: int | None = None  # The client is told of no more cached tokens than these.
    # The text that it goes on from has this many tokens, if an engine counted them.
    resumed_after: int = 0
    usage: Usage | None = None  # This and the timings are as the engine reported them.
    timings: object = None  # likewise
    has_output: bool = False
    had_reasoning_field: bool = False
    # Its content suggested that the template opens a thought, or that it does not.
    thought_was_opened: bool | None = None
    output: int = 0  # tokens, reasoning included
    reasoning: int = 0
    first_token: float = 0.0
    first_answer: float = 0.0
    last_token: float = 0.0
    is_complete: bool = False  # It neither failed nor was cancelled.
    failure: Failure | None = None
    stopped: Stop | None = None  # This says why Turnout ended it, or one of its choices.
    needed_window: int = 0  # It was not sent, because the server's window is shorter than this.
    backend_was_away: bool = False  # After the failure, it was loading, stopped or asleep.
    # Its refusal was the first to show that its target lacks these.
    lacks: tuple[Capability, ...] = ()
    repairs: tuple[Repair, ...] = ()  # These were made to its request and its reply.

    @property
    def spent_before(self) -> int:
        return max(self.step.spent, self.resumed_after)

    @property
    def purpose(self) -> Purpose | None:
        """Why its choice was asked for again, if it was."""
        return self.step.follow_up.purpose if self.step.follow_up else None

    @property
    def is_clamped(self) -> bool:
        """Whether it got a lower limit than one that the client gave."""
        has_own_limit = self.step.action is Action.BEGIN and self.requested_limit is not None
        return has_own_limit and self.limit not in (None, self.requested_limit)

    @property
    def overflowed(self) -> bool:
        """In mid-reply, an overflow is a break like any other."""
        is_refusal = self.step.action is Action.BEGIN and not self.has_output
        return is_refusal and self.failure is not None and self.failure.cause is Cause.OVERFLOW

    @property
    def was_refused(self) -> bool:
        return self.setback in _REFUSALS and not self.has_output

    @property
    def setback(self) -> Cause | Stop | None:
        """Why it did not give its reply, if it did not."""
        if self.failure:
            return self.failure.cause
        return self.stopped if self.stopped is Stop.WINDOW else None

    def add_output(self, pieces: int, *, thinking: bool = False) -> None:
        """Streamed pieces of text count as one token each, until the engine says otherwise."""
        self.has_output = True
        if pieces:
            self.last_token = now = monotonic()
            if not self.first_answer:
                if not self.first_token and self.on_first_token:
                    self.on_first_token()
                self.first_token = self.first_token or now
                self.first_answer = 0.0 if thinking else now
            self.output += pieces
            self.reasoning += pieces * thinking

    def note_progress(self, progress: Json) -> None:
        if total := positive_int(progress.get("total")):
            self.progress = min(positive_int(progress.get("processed")) or 0, total), total

    def add_figures(self, payload: Json, share_of_thinking: float = 0) -> None:
        """Notes the engine's own figures. Most do not say how much was thinking, so the caller may.

        The payload is left with only what the client may know of the cache.
        """
        self.timings = payload.get("timings") or self.timings
        reported = payload.get("usage")
        if self.own_cached is not None:
            if reported and not self.usage:
                self.cached = Usage.read(as_object(reported)).cached
            hide_cache_beyond(self.own_cached, payload)
        if reported and isinstance(reported, dict):
            usage = Usage.read(reported)
            if self.usage and self.target.engine.usage_per_choice:
                usage = self.usage.plus_output(usage.completion, usage.reasoning)
            self.usage = usage
            if usage.completion > self.output:
                self.output = usage.completion
            if usage.reasoning or share_of_thinking:
                thinking = usage.reasoning or round(usage.completion * share_of_thinking)
                self.reasoning = max(self.reasoning, thinking)

    def outcome(self) -> Outcome | None:
        """What it showed of its backend's speed and cache. None if that never began the work."""
        if (self.setback and not self.has_output) or not self.runs_the_model:
            return None
        timings = as_object(self.timings)
        seconds = max(self.ended - self.began - self.delayed, _LEAST_TIME)
        prompt = min(self.prompt, MOST_TOKENS)
        output = min(self.output, MOST_TOKENS)
        cached = min(self.cached or positive_int(timings.get("cache_n")) or 0, MOST_TOKENS)
        decoding = 0.0
        if isinstance(stated := timings.get("predicted_ms"), (int, float)) and stated > 0:
            decoding = min(stated, 1000 * seconds) / 1000
        elif self.last_token > self.first_token and output > 1:
            decoding = min((self.last_token - self.first_token) * output / (output - 1), seconds)
        return Outcome(
            seconds, self.is_complete, prompt, cached or None, output, (output and decoding) or None
        )


class Ending(NamedTuple):
    """How a reply that was finished turned out."""

    finish_reason: str | None = None
    rescues: tuple[str, ...] = ()  # what was done about each choice that was empty
    hint: str | None = None  # for the operator
    is_over_budget: bool = False  # A thought was ended for that reason, as far as can be told.


class Used(NamedTuple):
    """The tokens that a request counts for."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


_NOTHING = Used()
_NO_ENDING = Ending()


@dataclass(eq=False, slots=True)
class Record:
    """The one account of a request, from which its log line, metrics and usage are made.

    The endpoint opens and ends it, and each part on the way adds its own facts. Once it has been
    reported, nothing adds to it.
    """

    id: str
    path: str
    began: float = field(default_factory=monotonic)
    # This is the same moment as `began`, by the calendar.
    arrived: float = field(default_factory=time)
    ended: float = 0.0
    client: str = ANONYMOUS
    user: str = ""  # the end user
    via: tuple[str, ...] = ()  # It has come through the Turnouts with these ids.
    caller: dict[str, str] | None = None  # This says where it came from, if its key was refused.
    # Its client's limits let it in. It is None if it never came before them.
    is_admitted: bool | None = None
    model: str = UNKNOWN_MODEL  # the one that was asked for
    body: Json | None = None  # It is kept so that the log can leave out whatever quotes it.
    omitted: str = ""
    rough_prompt: int = 0  # This guess at its tokens goes by its size alone.
    first_claimed: float = 0.0  # This is its age in the queue, by the scheduler's clock.
    # Its last lease was expected to take this many seconds. It is 0 if unknown.
    predicted: float = 0.0
    sample: Sample | None = None  # This is that lease as it looked when it began.
    leased_at: int = 0  # how many attempts came before the latest lease
    # This says why each other backend did not get it.
    passed_over: dict[str, str] = field(default_factory=dict)
    attempts: list[Attempt] = field(default_factory=list)
    ending: Ending = _NO_ENDING
    error: ApiError | None = None
    moved_lines: int = 0  # `steady_prompt` moved so many lines of its system prompt.
    read_ahead: int = 0  # So many tokens of its prompt had been read before it came.
    reread: Reread | None = None
    waits: list[Wait] = field(default_factory=list)
    interrupt: Callable[[ApiError], None] | None = None  # It is set only while the request runs.
    check_access: Callable[[], None] | None = None  # It raises if its key no longer allows it.
    # While it has a lease, this brings the guess at its latest attempt's output up to date.
    guess_output: Callable[[], None] | None = None
    on_first_token: Callable[[], None] | None = None  # This tells the scheduler, for its lease.
    capture: Capture | None = None
    usage_sent: Usage | None = None  # The client was told this at the end of its reply.
    used: Used = _NOTHING
    # Gives the header lines by which an attempt goes on with the request's trace.
    trace: Callable[[Attempt], str] | None = None

    @property
    def queued(self) -> float:
        """Seconds that it has waited for a slot, a card or its client's limits."""
        return sum(wait.queued for wait in self.waits)

    @property
    def waited(self) -> float:
        """Seconds that it has been queued, or has waited for servers to start."""
        seconds = 0.0
        for wait in self.waits:
            if wait.was_queued:
                seconds += wait.queued + wait.starting
        return seconds

    def refuse_unless_begun(self, why: ApiError) -> None:
        """A request that a backend has been given is allowed to finish."""
        if self.interrupt and not self.attempts:
            self.interrupt(why)

    def tokens_used(self) -> Used:
        """What the client was told, though with all that was cached, or else what was seen."""
        counted, prompt, cached = self.counted_prompt()
        if (usage_sent := self.usage_sent) and usage_sent.prompt:
            was_hidden = counted and counted.own_cached is not None
            used = Used(
                usage_sent.prompt,
                cached if was_hidden else usage_sent.cached,
                usage_sent.completion,
            )
        else:
            output = sum(each.output or each.guessed_output for each in self.attempts)
            used = Used(prompt, cached, output)
        return used if max(used) < MOST_TOKENS else Used(*(min(n, MOST_TOKENS) for n in used))

    def tokens_so_far(self) -> Used:
        """Gives the tokens of a running request, whose prompt no engine may have reported yet."""
        if self.guess_output and self.attempts:
            self.guess_output()
        used = self.tokens_used()
        return used if used.prompt or not self.attempts else used._replace(prompt=self.rough_prompt)

    def usage(self) -> Usage | None:
        """Gives the usage that the client is told: the prompt once, and all output that it got."""
        total = None
        for attempt in self.attempts:
            step = attempt.step
            own = attempt.usage
            if step.action is Action.BEGIN:
                total = None
            elif step.action is Action.RESUME and not step.follow_up:
                total = Usage.of(attempt.prompt, attempt.spent_before)
            if attempt.setback:
                own = Usage.of(0, attempt.output) if attempt.has_output else None
            elif attempt.stopped and not own:  # It was closed before the engine could say.
                own = Usage.of(attempt.prompt or attempt.guessed_prompt, attempt.output)
            if own:
                total = total.plus_output(own.completion, own.reasoning) if total else own
        return total

    def leased_attempt(self) -> Attempt:
        """Returns the attempt that the latest lease was taken for, after any mended refusals."""
        last = len(self.attempts) - 1
        position = min(self.leased_at, last)
        while position < last and self.attempts[position + 1].step.is_mended:
            position += 1
        return self.attempts[position]

    def repairs(self) -> list[Repair]:
        """Lists the repairs made, but not those of a body that was refused all the same."""
        served = (each for each in self.attempts if each.has_output or not each.setback)
        return list(dict.fromkeys(repair for attempt in served for repair in attempt.repairs))

    def counted_prompt(self) -> tuple[Attempt | None, int, int]:
        """Returns the one attempt whose prompt counts, with its tokens and its cached tokens."""
        for attempt in self.attempts:
            if attempt.prompt:
                return attempt, attempt.prompt, attempt.cached
        for attempt in reversed(self.attempts):
            if attempt.guessed_prompt:
                return attempt, attempt.guessed_prompt, 0
        return None, 0, 0
