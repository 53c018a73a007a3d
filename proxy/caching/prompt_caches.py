"""What is done for the engines' caches before each chat and after it."""

import asyncio

from proxy.caching.call_spellings import CallSpellings
from proxy.caching.next_turns import NextTurn, NextTurns
from proxy.caching.read_ahead import Job, ReadAhead
from proxy.caching.recent_turns import RecentTurns
from proxy.caching.rereads import Rereads, line_at
from proxy.caching.steady_prompts import SteadyPrompts
from proxy.caching.turn import Turn
from proxy.caching.unread_text import Written
from proxy.chat.history import is_continuation
from proxy.chat.request import Request
from proxy.chat.wishes import owner_of
from proxy.core.jsonio import as_object
from proxy.fleet.catalog import Model
from proxy.prediction.target_stats import Sample
from proxy.relay.record import Attempt, Record
from proxy.relay.reply import Reply

_LONGEST_LINE = 2000


class PromptCaches:
    """Hands each chat to the parts of this package. Each of them owns its own state."""

    def __init__(self, read_ahead: ReadAhead, recent_turns: RecentTurns) -> None:
        self._read_ahead = read_ahead
        self._recent_turns = recent_turns
        self._spellings = CallSpellings()
        self._steady_prompts = SteadyPrompts()
        self._next_turns = NextTurns()
        self._rereads = Rereads()

    async def as_cached(self, request: Request, model: Model, record: Record) -> Request:
        """The same chat, in the form that an engine is most likely to have read before."""
        sent = messages = request.body["messages"]
        client = owner_of(record.client, request.wishes)
        messages = self._spellings.as_written(client, messages)
        if model.settings.steady_prompt:
            owner = client, model.name
            messages, record.moved_lines = await self._steady_prompts.steadied(owner, messages)
        if messages is sent:
            return request
        return request._replace(body={**request.body, "messages": messages})

    def begin(self, request: Request) -> NextTurn | None:
        """Returns the prediction that the chat makes true, which `end` must be given."""
        return self._next_turns.confirm(request)

    def end(self, request: Request, reply: Reply, record: Record, met: NextTurn | None) -> None:
        """The work is done in the event loop's next turn, after the reply's end has gone out."""
        record.read_ahead = met.tokens_read if met else 0
        asyncio.get_running_loop().call_soon(self._learn_from, request, reply, record)

    def _learn_from(self, request: Request, reply: Reply, record: Record) -> None:
        client = owner_of(request.client, request.wishes)
        for choice in reply.choices.values():
            for call in choice.sent_calls.values():
                self._spellings.note(client, str(call.head.get("id")), call.arguments.text)
            if choice.has_calls and choice.has_reasoning:
                self._next_turns.note_call_after_a_thought(request)
        if (sample := record.sample) is None or len(reply.choices) != 1:
            return
        leased = record.leased_attempt()
        reread = record.reread = self._rereads.explain(
            request, leased, _cached_tokens(leased, sample)
        )
        if reread and reread.change and record.capture:
            record.capture.changed_line = line_at(reread.change, request.body)[:_LONGEST_LINE]
        last = record.attempts[-1]
        (choice,) = reply.choices.values()
        turn = Turn(
            request, last.model, last.target, last.dropped, sample, last.prompt + last.output
        )
        self._recent_turns.add(turn)
        if choice.has_calls or not choice.answer.strip() or not _may_be_read_ahead(turn):
            return
        predicted = self._next_turns.predict(request, choice.answer, choice.has_reasoning)
        if predicted.caller.is_predictable and not turn.has_links:
            written = Written(choice.written_reasoning.text, choice.written_content.text)
            held = written if len(record.attempts) == 1 else None
            self._read_ahead.add(Job(turn, predicted, choice.reasoning, choice.answer, held))


def _cached_tokens(attempt: Attempt, sample: Sample) -> int | None:
    """Some engines report 0 whatever they keep."""
    is_told = sample.stats.reports_cache or "cache_n" in as_object(attempt.timings)
    outcome = attempt.outcome() if is_told else None
    return outcome.cached or 0 if outcome else None


def _may_be_read_ahead(turn: Turn) -> bool:
    request = turn.request
    return (
        turn.model.settings.read_ahead
        and turn.target.engine.reads_ahead
        and request.keep_alive != 0
        and request.body.get("cache_prompt") is not False
        and request.reasoning_on(turn.model.settings).mode not in ("raw", "content")
        and not is_continuation(request.body["messages"])
    )
