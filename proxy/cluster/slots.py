"""Slots over all replicas. A pick rests on what was last heard, and Valkey confirms it."""

import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

from proxy.cluster.exchange import Exchange, Hold, Share
from proxy.config.schema import BackendSettings, Config
from proxy.core import jsonio
from proxy.core.addresses import is_loopback
from proxy.core.slots import Slots
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Catalog, Target
from proxy.fleet.fleet import Fleet
from proxy.prediction.target_stats import Sample
from proxy.scheduling.claim import Claim, Lease
from proxy.scheduling.replicas import LastTurn, ReplicaSlots
from proxy.scheduling.scheduler import Scheduler
from proxy.state.folder import digest
from proxy.usage.replicas import HoldResult

_HOME_SECONDS = 3600


def _server_name(settings: BackendSettings) -> str:
    """It is the same on every replica, whatever its config calls the backend or logs in with."""
    parts = urlsplit(settings.url)
    host = settings.address or parts.hostname or ""
    host = socket.gethostname() if host in ("localhost", "127.0.0.1") else host
    return digest(host, is_loopback(host) and socket.gethostname(), parts.port, parts.path)


def _home_note(claim: Claim) -> str | None:
    """The name under which Valkey notes where this conversation's last prompt went."""
    model = claim.model
    if claim.prefixes.conversation is None or len(model.targets) < 2 or not model.settings.affinity:
        return None
    return f"home:{digest(claim.client, model.name, claim.prefixes.conversation)}"


class ClusterSlots(ReplicaSlots):
    """Owns what Valkey has granted to each lease, and tells each `Slots` what others have taken."""

    def __init__(self, exchange: Exchange, fleet: Fleet) -> None:
        self._exchange = exchange
        self._fleet = fleet
        self._holds: dict[Sample, Hold] = {}
        self._names = WeakKeyDictionary[Backend, str]()
        self._named_for: Config | None = None
        self._slots: dict[tuple[Slots, Backend], Share] = {}
        self._slots_of: Catalog | None = None
        exchange.subscribe(self._follow_view)

    async def last_turn_of(self, claim: Claim) -> LastTurn | None:
        exchange = self._exchange
        if claim.prefixes.is_another_conversation or not (name := _home_note(claim)):
            if exchange.replicas > 1 and exchange.is_out_of_date:
                await exchange.catch_up()
        elif note := await exchange.note(name):
            run, server, hashes = jsonio.loads(note)
            for target in self._fleet.catalog.latest(claim.model).targets:
                if run != exchange.run and self._name_of(target.backend) == server:
                    return LastTurn(target, tuple(hashes))
        return None

    async def confirm(self, claim: Claim, lease: Lease) -> bool:
        target = lease.target
        asked = list(self._slots_on(target, lease.tokens))
        shares = [share for share, _ in asked]
        hold = self._holds[lease.sample] = Hold(shares, claim.priority)
        if shares and (name := _home_note(claim)):
            home = (self._exchange.run, shares[0].name, claim.prefixes.hashes)
            hold.note = (name, jsonio.dumps(home).decode(), _HOME_SECONDS)
        if not any(share.limit for share in shares):
            self._exchange.take_unasked(hold)
        elif await self._exchange.take(hold) is HoldResult.FULL:
            # A request can outlive its model's place in the catalog, and the names of its slots.
            self._slots |= {(slots, target.backend): share for share, slots in asked}
            self._follow_view()
            return False
        return True

    def released(self, lease: Lease) -> None:
        if hold := self._holds.pop(lease.sample, None):
            self._exchange.give_back(hold)

    def note_waiting(self) -> None:
        self._exchange.nudge()

    def running_elsewhere(self, backend: Backend) -> int:
        return self._exchange.elsewhere.get(self._name_of(backend) or "", 0)

    def wanted_by(self, scheduler: Scheduler) -> Mapping[str, int]:
        wants: dict[str, int] = {}
        for target, priority in scheduler.wanted_targets():
            for share, _ in self._slots_on(target):
                if share.limit:
                    wants[share.queue] = max(priority, wants.get(share.queue, priority))
        return wants

    def _name_of(self, backend: Backend) -> str | None:
        """None for a server that this replica starts, which is its own."""
        if self._named_for is not self._fleet.config:
            self._named_for = self._fleet.config
            # Two backends with one URL have slots of their own, as they do with no cluster.
            seen = Counter[str]()
            for _, each in sorted(self._fleet.backends.items()):
                if not each.settings.command:
                    name = _server_name(each.settings)
                    self._names[each] = name + "'" * seen[name]
                    seen[name] += 1
        return self._names.get(backend)

    def _slots_on(self, target: Target, tokens: int = 0) -> Iterator[tuple[Share, Slots]]:
        """A pool goes whole to the next in turn, or small prompts would keep a large one out."""
        backend = target.backend
        if name := self._name_of(backend):
            yield Share(name, 1, backend.slots or 0, name), backend.requests
            if slots := target.facts.slots:
                own = f"{name} model {target.served_name}"
                yield Share(own, 1, slots, own), target.requests
            if backend.shares_context:
                yield Share(f"{name} tokens", tokens, target.window or 0, name), backend.pool

    def _follow_view(self) -> None:
        exchange = self._exchange
        changed = set()
        if (catalog := self._fleet.catalog) is not self._slots_of:
            for slots, backend in self._slots:
                slots.elsewhere = 0
                changed.add(backend)
            self._slots_of = catalog
            self._slots = {
                (slots, target.backend): share
                for model in catalog.models.values()
                for target in model.targets
                for share, slots in self._slots_on(target)
            }
        for (slots, backend), (name, _, limit, queue) in self._slots.items():
            promised = exchange.promised.get(queue, 0) * (1 if queue == name else limit)
            elsewhere = exchange.elsewhere.get(name, 0) + promised
            if elsewhere != slots.elsewhere:
                slots.elsewhere = elsewhere
                changed.add(backend)
        if changed:
            self._fleet.backends_changed(changed)
