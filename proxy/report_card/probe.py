"""Trying models through a Turnout's admin routes."""

from collections.abc import Callable
from typing import Protocol

import httpx

from proxy.core.jsonio import Json
from proxy.report_card.checks import Examiner
from proxy.report_card.findings import Check, Finding, ReportCard, Verdict
from proxy.report_card.subject import NoReply, Subject, Unavailable


class Watcher(Protocol):
    """Is told of each step as it happens, since a card can take minutes."""

    def begin(self, card: ReportCard) -> None: ...

    def checking(self, card: ReportCard, check: Check) -> None: ...

    def checked(self, card: ReportCard, check: Check) -> None: ...

    def end(self, card: ReportCard) -> None: ...


async def _fill_in(card: ReportCard, subject: Subject, watcher: Watcher) -> None:
    examiner = Examiner(subject, card)
    try:
        await examiner.load()
    except NoReply as error:
        card.is_for_chat = not await subject.makes_embeddings()
        card.error = str(error) if card.is_for_chat else None
        return
    for check, run in examiner.checks.items():
        watcher.checking(card, check)
        try:
            card.checks[check] = await run()
        except NoReply as error:
            if check is Check.ANSWERS:
                card.error = str(error)
                return
            verdict = Verdict.UNKNOWN if isinstance(error, Unavailable) else Verdict.FAILS
            card.checks[check] = Finding(verdict, f"The request failed: {error}")
        watcher.checked(card, check)


def pairs_in(status: Json, is_wanted: Callable[[Json], bool]) -> list[tuple[str, str]]:
    """Each wanted model with each of its enabled backends."""
    enabled = {each["name"] for each in status["backends"] if each["enabled"]}
    models = filter(is_wanted, status["models"])
    return [(m["name"], backend) for m in models for backend in m["backends"] if backend in enabled]


async def try_models(
    http: httpx.AsyncClient, pairs: list[tuple[str, str]], watcher: Watcher
) -> list[ReportCard]:
    cards = [ReportCard(model, backend) for model, backend in pairs]
    for card in cards:
        watcher.begin(card)
        await _fill_in(card, Subject(http, card.model, card.backend), watcher)
        watcher.end(card)
    return cards


async def try_models_here(
    url: str, headers: dict[str, str], pairs: list[tuple[str, str]], watcher: Watcher
) -> list[ReportCard]:
    """The URL is this very process's socket, which its certificate does not name."""
    async with httpx.AsyncClient(
        base_url=url, headers=headers, trust_env=False, timeout=None, verify=False
    ) as http:
        return await try_models(http, pairs, watcher)
