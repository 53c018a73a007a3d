"""The scheduler's part in a cluster. It picks by what it last heard, and Valkey confirms."""

import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from proxy.chat.request import Request
from proxy.cluster.exchange import Exchange, Hold, HoldResult, Share
from proxy.core import jsonio
from proxy.core.addresses import is_loopback
from proxy.core.slots import Slots
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Model, Target
from proxy.fleet.fleet import Fleet
from proxy.prediction.target_stats import Sample
from proxy.scheduling.queue import Claim, Lease
from proxy.scheduling.scheduler import Scheduler
from proxy.state.folder import digest

_HOME_SECONDS = 3600


@lru_cache(maxsize=4096)
def _server_name(url: str, address: str | None) -> str:
    """The same on every replica, whatever its config calls the backend or logs in with."""
    parts = urlsplit(url)
    host = address or parts.hostname or ""
    host = socket.gethostname() if host in ("localhost", "127.0.0.1") else host
    return digest(host, is_loopback(host) and socket.gethostname(), parts.port, parts.path)


def _name_of(backend: Backend) -> str | None:
    """None for a server that this replica starts, which is its own."""
    settings = backend.settings
    if settings.command:
        return None
    return _server_name(settings.url, settings.address) + "'" * backend.twins_before


def _slots_on(target: Target, tokens: int = 0) -> Iterator[tuple[Share, Slots]]:
    """A pool goes whole to the next in line, or small prompts would keep a large one out."""
    backend = target.backend
    if name := _name_of(backend):
        yield Share(name, 1, backend.slots or 0, name), backend.requests
        if slots := target.facts.slots:
            own = f"{name} model {target.upstream_name}"
            yield Share(own, 1, slots, own), target.requests
        if backend.shares_context:
            yield Share(f"{name} tokens", tokens, target.window or 0, name), backend.pool


def _home_note(asker: Request | Claim, model: Model) -> str | None:
    if asker.prefixes.conversation is None or len(model.targets) < 2 or not model.settings.affinity:
        return None
    return f"home:{digest(asker.client, model.name, asker.prefixes.conversation)}"


class ClusterSlots:
    def __init__(self, cluster: Exchange, fleet: Fleet, scheduler: Scheduler) -> None:
        self.cluster, self._fleet, self._scheduler = cluster, fleet, scheduler
        self._holds: dict[Sample, Hold] = {}
        self._catalog: Catalog | None = None
        self._slots: dict[tuple[Slots, Backend], Share] = {}
        cluster.wants, cluster.on_view = self._wants, self._follow_view
        scheduler.on_release = self._released

    def configure(self) -> None:
        """Two backends with one URL have slots of their own, as they do with no cluster."""
        seen = Counter[str]()
        for _, backend in sorted(self._fleet.backends.items()):
            if not (settings := backend.settings).command:
                backend.twins_before = seen[name := _server_name(settings.url, settings.address)]
                seen[name] += 1

    def running_elsewhere(self, backend: Backend) -> int:
        return self.cluster.elsewhere.get(_name_of(backend) or "", 0)

    async def prepare(self, request: Request, model: Model) -> None:
        """Find out what other replicas know that bears on where this request should go."""
        if not request.prefixes.is_another_conversation and (name := _home_note(request, model)):
            if note := await self.cluster.note(name):
                self._adopt(request, self._fleet.catalog.latest(model), *jsonio.loads(note))
        elif self.cluster.replicas > 1 and self.cluster.is_out_of_date:
            await self.cluster.catch_up()

    def note_waiting(self) -> None:
        self.cluster.nudge()

    async def confirm(self, claim: Claim, lease: Lease) -> bool:
        """False if another replica was first. Either way, the caller must release the lease."""
        target = lease.target
        asked = list(_slots_on(target, lease.tokens))
        shares = [share for share, _ in asked]
        hold = self._holds[lease.sample] = Hold(shares, claim.priority)
        if shares and (name := _home_note(claim, claim.model)):
            home = (self.cluster.run, shares[0].name, claim.prefixes.hashes)
            hold.note = (name, jsonio.dumps(home).decode(), _HOME_SECONDS)
        if not any(share.limit for share in shares):
            self.cluster.take_unasked(hold)
        elif await self.cluster.take(hold) is HoldResult.FULL:
            # A request can outlive its model's place in the catalog, and the names of its slots.
            self._slots |= {(slots, target.backend): share for share, slots in asked}
            self._follow_view()
            return False
        return True

    def _released(self, lease: Lease) -> None:
        if hold := self._holds.pop(lease.sample, None):
            self.cluster.give_back(hold)

    def _adopt(
        self, request: Request, model: Model, run: str, server: str, hashes: list[int]
    ) -> None:
        for target in model.targets if run != self.cluster.run else ():
            if _name_of(target.backend) == server:
                self._scheduler.adopt(request, model, target, tuple(hashes))
                return

    def _wants(self) -> Mapping[str, int]:
        wants: dict[str, int] = {}
        for target, priority in self._scheduler.wanted_targets():
            for share, _ in _slots_on(target):
                if share.limit:
                    wants[share.line] = max(priority, wants.get(share.line, priority))
        return wants

    def _follow_view(self) -> None:
        cluster, changed = self.cluster, set()
        if (catalog := self._fleet.catalog) is not self._catalog:
            for slots, _ in self._slots:
                slots.elsewhere = 0
            targets = [target for model in catalog.models.values() for target in model.targets]
            self._catalog, changed = catalog, {backend for _, backend in self._slots}
            self._slots = {
                (slots, target.backend): share
                for target in targets
                for share, slots in _slots_on(target)
            }
        for (slots, backend), (name, _, limit, line) in self._slots.items():
            promised = cluster.promised.get(line, 0) * (1 if line == name else limit)
            elsewhere = cluster.elsewhere.get(name, 0) + promised
            if elsewhere != slots.elsewhere:
                slots.elsewhere = elsewhere
                changed.add(backend)
        if changed:
            self._scheduler.backends_changed(changed)
