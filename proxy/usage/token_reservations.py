"""Tokens that a client's requests are about to use, set aside under its limits."""

import asyncio
import sys
from collections.abc import Callable
from typing import NamedTuple

from proxy.chat.request import Kind, Request, choices_in
from proxy.context.prompt import MESSAGE_ALLOWANCE, TEMPLATE_ALLOWANCE, lower_limit, requested_limit
from proxy.core.errors import ApiError
from proxy.fleet.catalog import Model
from proxy.relay.draft import WRITING
from proxy.relay.record import Record

_LONG_REPLY = 4096  # So many tokens are set aside for a reply that has no limit.
_BATCHES = ("prompt", "input", "documents", "texts")


def most_tokens(request: Request, model: Model) -> int:
    """What it could use. Until its prompt is counted, every byte may be a token."""
    body = request.body
    output = 0
    cap = model.cap or sys.maxsize
    if request.kind in WRITING:
        limit = lower_limit(requested_limit(body), model.settings.context.max_output)
        output = min(_LONG_REPLY if limit is None else limit, cap) * choices_in(body)
    batches = (each for each in map(body.get, _BATCHES) if each and isinstance(each, list))
    prompts = max((len(each) for each in batches if type(each[0]) is not int), default=1)
    size = request.prefixes.size + MESSAGE_ALLOWANCE * prompts
    if request.kind is Kind.CHAT:
        size += TEMPLATE_ALLOWANCE + MESSAGE_ALLOWANCE * len(body["messages"])
    elif isinstance(query := body.get("query"), str):
        size += len(query) * prompts  # It is read again with each document.
    return min(size, prompts * cap) + output * prompts


class Reservation(NamedTuple):
    tokens: int
    is_let_in: asyncio.Event
    refusal: Callable[[], ApiError]  # It makes the error for when the limit has been reached.


class TokenReservations:
    """Holds one client's reservations.

    A request goes ahead while those before it cannot use up what is left.
    """

    def __init__(self) -> None:
        self._waiting: dict[Record, Reservation] = {}
        self._let_in: dict[Record, Reservation] = {}
        self._reserved = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def is_next(self, record: Record) -> bool:
        return next(iter(self._waiting), None) is record

    def join(self, record: Record, ticket: Reservation) -> None:
        self._waiting[record] = ticket

    def leave(self, record: Record) -> bool:
        """Returns whether it was here."""
        if ticket := self._let_in.pop(record, None):
            self._reserved -= ticket.tokens
        return bool(ticket or self._waiting.pop(record, None))

    def let_in(self, left: float) -> None:
        while self._waiting and self._reserved < left:
            record = next(iter(self._waiting))
            self._let_in[record] = ticket = self._waiting.pop(record)
            self._reserved += ticket.tokens
            ticket.is_let_in.set()

    def refuse_all(self) -> None:
        """Only those that a backend is already working on stay."""
        for record, ticket in (self._let_in | self._waiting).items():
            if not record.attempts:
                self.leave(record)
                record.refuse_unless_begun(ticket.refusal())
