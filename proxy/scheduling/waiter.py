"""A claim while the scheduler has it. Nothing outside this package changes one."""

import math
from collections.abc import Collection, Mapping

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Target
from proxy.scheduling.claim import Claim, Lease, Need, Refusal, RefusalCause
from proxy.scheduling.demand import DemandAnswer, UnderWay
from proxy.scheduling.wait import Obstacle

_BYTES_A_TOKEN = 3
_USUAL_REPLY = 2048
_RETURNS_TO_ANOTHER = Need("the request goes back to an earlier launch mode")


class Waiter:
    """One claim, with what the scheduler has worked out about it. It ends with an `outcome`.

    A waiter may hold out: it turns free slots down, to wait for a busy backend where it would
    finish sooner. That is what keeps a conversation with its cache.
    """

    # Most claims get a slot at once, and keep these values.
    outcome: Lease | Refusal | None = None
    answer: DemandAnswer | None = None  # This is the latest from hosting.
    room_was_made = False
    without_room: Mapping[object, Need] = {}  # These targets, by their keys, cannot be loaded.
    awaited: Backend | None = None  # It expects this backend's next slot.
    turned_down: frozenset[Backend] = frozenset()
    # It waits for room in these targets' caches, with a handicap in each line.
    crowded_out: Mapping[Target, float] = {}
    holds_out_since: float | None = None
    holds_out_until = math.inf

    def __init__(self, claim: Claim, number: int, arrived: float, only: Backend | None) -> None:
        self.claim = claim
        self.number = number  # Numbers follow the order of arrival.
        self.arrived = arrived
        self.only = only  # It returns to this launch mode, and takes no other.
        self.needs: dict[Target, Need] = {}

    def need_on(self, target: Target) -> Need:
        if (need := self.needs.get(target)) is None:
            if self.only and self.only is not target.backend:
                need = _RETURNS_TO_ANOTHER
            else:
                need = self.without_room.get(target.key) or self.claim.need_on(target)
            self.needs[target] = need
        return need

    def work_out_all_needs(self) -> None:
        self.needs = {target: self.need_on(target) for target in self.claim.model.targets}

    @property
    def suitable_backends(self) -> set[Backend]:
        return {target.backend for target, need in self.needs.items() if not need.unsuitable}

    @property
    def backends(self) -> set[Backend]:
        """Returns the backends in whose queues for a slot it stands."""
        crowded = (target.backend for target in self.crowded_out)
        return self.suitable_backends.difference(self.turned_down, crowded)

    def is_affected_by(self, backends: Collection[Backend]) -> bool:
        return not (self.suitable_backends - self.turned_down).isdisjoint(backends)

    @property
    def time_left(self) -> float:
        claim = self.claim
        return claim.catalog.config.timeouts.queue - claim.queued_before - claim.wait.queued

    @property
    def patient_until(self) -> float:
        """From then on it takes any free slot."""
        return self.arrived + self.claim.catalog.config.timeouts.queue / 2

    @property
    def next_decision(self) -> float:
        """Time alone changes its pick then."""
        return min(self.holds_out_until, self.patient_until if self.crowded_out else math.inf)

    def needs_a_load(self, target: Target) -> bool:
        return target.needs_room or self.has_outgrown(target)

    def has_outgrown(self, target: Target) -> bool:
        return target.can_grow and target.is_outgrown_by(self.need_on(target).window)

    def is_too_late_for(self, backend: Backend) -> bool:
        return self.claim.since > backend.lifecycle.closed_since

    def tokens_on(self, target: Target) -> int:
        """The need of a prompt that surely fits is only an upper bound, so its size is used too."""
        need = self.needs[target]
        likely = self.claim.prefixes.size // _BYTES_A_TOKEN + _USUAL_REPLY
        return max(min(need.tokens, likely), need.window)

    def renew(self, claim: Claim) -> None:
        self.claim = claim
        self.needs = {}
        self.turned_down = frozenset()
        self.crowded_out = {}
        self.work_out_all_needs()

    def note_answer(self, answer: DemandAnswer) -> None:
        self.answer = answer
        self.claim.wait.note_obstacle(next(iter(answer.obstacles.values()), None))
        if isinstance(answer, UnderWay):
            self.room_was_made |= answer.made_room
            for backend in answer.behind:
                self.claim.wait.wait_behind(backend)

    def rule_out(self, obstacles: Mapping[Target, Obstacle]) -> None:
        more: dict[object, Need] = {
            target.key: Need(obstacle.reason) for target, obstacle in obstacles.items()
        }
        self.without_room = {**self.without_room, **more}
        self.needs = {t: self.without_room.get(t.key, need) for t, need in self.needs.items()}

    def hold_out(self, turned_down: set[Backend], now: float, until: float) -> None:
        self.turned_down = (self.turned_down | turned_down) - {self.awaited}
        self.holds_out_since = self.holds_out_since or now
        self.holds_out_until = until

    def stop_holding_out(self, *, for_good: bool = False) -> None:
        self.turned_down = frozenset()
        self.holds_out_until = math.inf
        if for_good:
            self.holds_out_since = -math.inf

    def refusal(self, cause: RefusalCause, reasons: Mapping[str, str]) -> Refusal:
        return Refusal(cause, self.claim, reasons, self.needs, self.without_room)
