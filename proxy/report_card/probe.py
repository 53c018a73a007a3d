"""Trying every model, through the running Turnout or through a private copy."""

import contextlib
from collections.abc import AsyncIterator, Callable, Container
from typing import Protocol

import httpx

from proxy.app import Turnout
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.core import jsonio, log
from proxy.core.jsonio import Json
from proxy.report_card.checks import Examiner
from proxy.report_card.findings import Check, Finding, ReportCard, Verdict
from proxy.report_card.subject import NoReply, Subject, Unavailable
from proxy.web.server import bind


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


@contextlib.asynccontextmanager
async def private_copy(
    config: Config, backends: Container[str]
) -> AsyncIterator[tuple[httpx.AsyncClient, Json]]:
    """A Turnout in this process that uses only these backends. Yields a client and its status."""
    log.configure("error", "text")
    sections = {
        name: each.model_copy(
            update={"preload": False, "sleep": False, "enabled": each.enabled and name in backends}
        )
        for name, each in config.backends.items()
    }
    closed = dict.fromkeys(("admin_key", "viewer_key", "tls", "cluster"))
    own = config.model_copy(update={"backends": sections, "folders": (), "clients": {}, **closed})
    turnout = Turnout(Startup(own), bind("127.0.0.1", 0))
    async with (
        turnout.running(),
        httpx.AsyncClient(base_url=turnout.server.url, trust_env=False, timeout=None) as http,
    ):
        await turnout.fleet.wait_for_first_probes(5)
        yield http, jsonio.loads((await http.get("/admin/status")).content)
