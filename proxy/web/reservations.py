"""Tokens that a client's requests are about to use, set aside under its limits."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from proxy.core.errors import ApiError
from proxy.relay.record import Record


class Ticket(NamedTuple):
    tokens: int
    is_let_in: asyncio.Event
    refusal: Callable[[], ApiError]  # for when the limit has been reached


class Reservations:
    """One client's. A request goes ahead while those before it cannot use up what is left."""

    def __init__(self) -> None:
        self._waiting: dict[Record, Ticket] = {}
        self._let_in: dict[Record, Ticket] = {}
        self._reserved = 0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def is_next(self, record: Record) -> bool:
        return next(iter(self._waiting), None) is record

    def join(self, record: Record, ticket: Ticket) -> None:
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
