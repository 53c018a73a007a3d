"""The latest report card of each model on each backend, for the page."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError
from starlette.requests import Request

from proxy.admin.jobs import Job
from proxy.config.schema import ClientSettings
from proxy.core.addresses import base_url
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.fleet.fleet import Fleet
from proxy.report_card import wording
from proxy.report_card.findings import Check, ReportCard, Verdict
from proxy.web.models import find_model

_KEY_HEADERS = ("authorization", "x-api-key")
_COUNTED = {
    Verdict.OK: "passed",
    Verdict.REPAIRED: "repaired by Turnout",
    Verdict.FAILS: "failed",
    Verdict.UNKNOWN: "unknown",
}


class _Kept(NamedTuple):
    card: ReportCard
    subject: object  # The findings hold only while the model is served in this way.
    time: float


@dataclass(frozen=True)
class _Progress:
    job: Job
    probes: "Probes"

    def begin(self, card: ReportCard) -> None:
        self.job.text = f"Waiting for its first reply on {card.backend}"

    def checking(self, card: ReportCard, check: Check) -> None:
        self.job.text = wording.progress_of(card, check)

    def checked(self, card: ReportCard, check: Check) -> None:
        pass

    def end(self, card: ReportCard) -> None:
        self.probes.keep(card)


class Probes:
    """Owns the cards, in memory. They come from the page's jobs and from `check --probe`."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._kept: dict[tuple[str, str], _Kept] = {}

    def _subject_of(self, card: ReportCard) -> object:
        model = self._fleet.catalog.models.get(card.model)
        backend = self._fleet.backends.get(card.backend)
        if model is None or backend is None or backend not in model.positions:
            return None
        return backend.settings.server_digest, model.file_written, model.settings.repair

    def keep(self, card: ReportCard) -> None:
        """A probe that got no reply has found nothing, so it leaves earlier findings alone."""
        if not card.error and (subject := self._subject_of(card)):
            self._kept[card.model, card.backend] = _Kept(card, subject, time.time())

    def keep_those_in(self, body: Json) -> None:
        try:
            cards = TypeAdapter(list[ReportCard]).validate_python(body.get("cards"))
        except ValidationError:
            raise bad_request("send the `models` of `check --probe --json`", "cards") from None
        for card in cards:
            self.keep(card)

    async def run(self, name: str, request: Request, job: Job) -> str:
        """It asks as the operator would, over a connection to this Turnout and with their key."""
        model = find_model(self._fleet, name, ClientSettings())
        pairs = [(model.name, each.name) for each in model.positions if each.enabled]
        if not pairs:
            raise ApiError(409, "no_backend", f"{name} has no backend that is enabled")
        # Importing httpx would slow every start, and most runs never probe.
        probe = await asyncio.to_thread(import_module, "proxy.report_card.probe")
        host, port = request.scope["server"]
        url = base_url(host, port, request.scope["scheme"])
        key = {each: request.headers[each] for each in _KEY_HEADERS if each in request.headers}
        cards = await probe.try_models_here(url, key, pairs, _Progress(job, self))
        if all(card.error for card in cards):
            raise ApiError(502, "backend_failed", cards[0].error)
        return "\n".join(f"{card.model} on {card.backend}: {_summary(card)}" for card in cards)

    def as_json(self) -> Json:
        current = (k for k in self._kept.values() if self._subject_of(k.card) == k.subject)
        return {"cards": list(map(_shown, current))}


def _summary(card: ReportCard) -> str:
    counts = Counter(finding.verdict for finding in card.checks.values())
    parts = (f"{counts[verdict]} {words}" for verdict, words in _COUNTED.items() if counts[verdict])
    return wording.why_untried(card) or ", ".join(parts)


def _shown(kept: _Kept) -> Json:
    card = kept.card
    checks = [{"title": wording.TITLES[k], **each._asdict()} for k, each in card.checks.items()]
    about = {"model": card.model, "backend": card.backend, "time": kept.time}
    return about | {"summary": _summary(card), "checks": checks}
