"""Deciding what to load, where, and what must go first. It is a pure function of a snapshot."""

from dataclasses import replace
from enum import Enum, auto

from proxy.fleet.lifecycle import ARRIVING, LEAVING
from proxy.hosting.eviction import CardBudget, EvictionPlan, plan_clearing, plan_load
from proxy.hosting.load_job import (
    Begin,
    LoadAction,
    LoadDecision,
    LoadJob,
    LoadKind,
    LoadRequest,
    NothingFits,
    Prepare,
    ServerTask,
    Shortage,
)
from proxy.hosting.snapshot import CardSnapshot, ServerId, ServerSnapshot, Snapshot


class _Policy(Enum):
    """How far to go for a load."""

    NEVER_EVICT = auto()
    FIT_AS_IT_IS = auto()  # It begins only if it surely fits, since room can be made if not.
    EVICT = auto()
    SQUEEZE = auto()  # After every eviction, it may begin in less than its estimate.


def decide(request: LoadRequest, snapshot: Snapshot) -> LoadDecision | NothingFits:
    """A job that fits as things stand comes first, then one that evicts, and then a tight fit."""
    policies = [_Policy.FIT_AS_IT_IS, _Policy.EVICT] if request.may_evict else [_Policy.NEVER_EVICT]
    if request.may_evict and request.may_evict_only is None:
        policies.append(_Policy.SQUEEZE)
    shortages: dict[LoadJob, Shortage] = {}
    for policy in policies:
        if policy is _Policy.SQUEEZE and any(each.may_pass for each in shortages.values()):
            break
        for job in request.jobs:
            found = _Trial(job, policy, request.may_evict_only, snapshot).outcome()
            if not isinstance(found, Shortage):
                return LoadDecision(job, found)
            if job.failed_on and policy is _Policy.EVICT:
                return LoadDecision(job, ServerTask.BACK_OFF)
            shortages[job] = found
    return NothingFits(shortages)


class _Trial:
    """One job under one policy. It holds only what follows from those and from the snapshot."""

    def __init__(
        self, job: LoadJob, policy: _Policy, only: frozenset[ServerId] | None, snapshot: Snapshot
    ) -> None:
        self._job = job
        self._policy = policy
        self._only = only
        self._snapshot = snapshot
        self._may_evict = policy in (_Policy.EVICT, _Policy.SQUEEZE)
        self._cards = [each for each in snapshot.usable(job.cards) if each.key not in job.failed_on]
        self._others = [each for each in snapshot.servers if each.id != job.server]
        self._movable = {
            each.occupant: each
            for each in self._others
            if each.can_make_way and (only is None or each.id in only)
        }
        self._reserved = {key for key, by in snapshot.reserved_cards.items() if by != job.server}
        next_in_group = snapshot.reserved_groups.get(job.group or "", job.server)
        self._is_next_in_its_group = next_in_group == job.server

    def outcome(self) -> LoadAction | Shortage:
        job = self._job
        if job.kind is LoadKind.RESTART:
            return ServerTask.STOP_FOR_WINDOW if job.can_begin else Prepare(drain=(job.server,))
        if job.wants_checking:
            return ServerTask.CHECK_ESTIMATE
        if not job.can_begin:
            return Prepare()
        found = self._on_cards() if job.cards else Begin(())
        if job.group and job.kind is not LoadKind.SELF_LOAD and not isinstance(found, Shortage):
            found = self._in_its_group(found)
        only_waits = isinstance(found, Prepare) and not found.makes_room
        return Shortage() if only_waits and self._would_wait_for_strangers() else found

    def _would_wait_for_strangers(self) -> bool:
        """A request that may evict only its own model's servers waits for no other model."""
        if self._only is None:
            return False
        keys = {card.key for card in self._cards}
        group = self._job.group
        return bool(keys & self._reserved or not self._is_next_in_its_group) or any(
            keys & each.cards or (group and group == each.group)
            for each in self._others
            if each.id not in self._only and each.phase in (*ARRIVING, *LEAVING)
        )

    def _in_its_group(self, on_cards: Begin | Prepare) -> Begin | Prepare | Shortage:
        rivals = [s for s in self._others if s.group == self._job.group and s.fills_its_group]
        changing = [each for each in rivals if each.phase in (*ARRIVING, *LEAVING)]
        for rival in rivals:
            if rival not in changing and not (self._may_evict and rival.occupant in self._movable):
                return Shortage(rival=rival)
        if not rivals and self._is_next_in_its_group:
            return on_cards
        if changing or not self._is_next_in_its_group:
            step = Prepare(behind=_arriving(changing))
        else:
            step = _evicting(rivals)
        cards = on_cards.reserves_cards if isinstance(on_cards, Prepare) else frozenset()
        return replace(step, reserves_cards=cards, reserves_group=True)

    def _on_cards(self) -> Begin | Prepare | Shortage:
        job = self._job
        can_wait = self._policy is _Policy.NEVER_EVICT  # A preload can, until ComfyUI's next job.
        cards = [c for c in self._cards if not c.is_taken_by_comfyui(between_jobs=can_wait)]
        if job.need.on_each == 0 and len(cards) == job.card_count:
            return Begin(tuple(cards))
        plan, is_crowded = self._plan(
            [self._budget(card) for card in cards if card.key not in self._reserved]
        )
        keys = frozenset(card.key for card in cards)
        loading = _arriving([each for each in self._others if keys & each.cards])
        if plan is None:
            may_change = keys & self._reserved or any(map(self._snapshot.is_in_flux, cards))
            if self._may_evict and may_change:
                return Prepare(behind=loading, reserves_cards=keys)
            return self._without_room()
        keys = frozenset(budget.key for budget in plan.budgets)
        chosen = tuple(card for card in cards if card.key in keys)
        # Memory that is on its way back may be all that is needed, and a load that is under way
        # counts twice. So nothing more is evicted until the readings have caught up.
        is_unclear = any(map(self._snapshot.is_settling, cards)) or any(c.promised for c in chosen)
        is_sure = job.need.on_each is not None and not is_crowded
        if plan.is_ready and (is_sure or not is_unclear):
            return Begin(chosen, is_crowded)
        if self._policy is _Policy.FIT_AS_IT_IS:
            return Shortage()
        if is_unclear:
            return Prepare(behind=loading, reserves_cards=keys)
        # ComfyUI's share is an estimate, so nothing is stopped until it has been seen to come back.
        if plan.reclaim and not plan.must_wait:
            reclaim = tuple(c for c in chosen if any(each.key == c.key for each in plan.reclaim))
            return Prepare(reclaim=reclaim, reserves_cards=keys)
        return replace(_evicting([self._movable[each] for each in plan.evict]), reserves_cards=keys)

    def _budget(self, card: CardSnapshot, *, after_the_job: bool = False) -> CardBudget:
        job = self._job
        may_reclaim = self._may_evict or after_the_job
        budget = card.budget(may_reclaim=may_reclaim, after_the_job=after_the_job)
        margin = job.need.margin_on(card.settings)
        if job.need.on_each and card.reading.total:
            share = int(job.share_of_a_card * card.reading.total)
            margin = max(margin, share - job.need.on_each - budget.reserve)
        credit = job.frees_by_itself // job.card_count
        return replace(
            budget, margin=margin, free=None if budget.free is None else budget.free + credit
        )

    def _plan(self, budgets: list[CardBudget]) -> tuple[EvictionPlan | None, bool]:
        """The best plan, and whether the server would be crowded under it."""
        job = self._job
        need = job.need.on_each
        occupants = list(self._movable)
        awake = [each for each in occupants if not each.is_dormant]
        if need is not None:
            plan = plan_load(need, job.card_count, budgets, occupants if self._may_evict else [])
            if plan or job.need.is_firm or self._policy in (_Policy.FIT_AS_IT_IS, _Policy.EVICT):
                return plan, False
            plan = plan_clearing(job.card_count, budgets, awake)
            if plan and self._policy is _Policy.NEVER_EVICT:
                # It is squeezed in only if waiting for enough room would be of no use.
                at_most = self._snapshot.headroom(job.cards, job.card_count).at_most
                plan = plan if plan.is_ready and at_most < need * job.card_count else None
            return plan, True
        if job.needs_a_clear_card:
            plan = plan_clearing(job.card_count, budgets, occupants)
            return plan if plan and (plan.is_ready or self._may_evict) else None, False
        # It may well be small, so it waits for nobody's reply, and ComfyUI is left alone.
        may_clear = self._policy is not _Policy.NEVER_EVICT
        cleared = [each for each in awake if may_clear and not each.is_replying]
        budgets = [replace(each, reclaimable=0) for each in budgets]
        plan = plan_clearing(job.card_count, budgets, cleared)
        staying = (each for each in awake if each not in cleared)
        return plan, bool(
            plan and any(b.key in each.uses for each in staying for b in plan.budgets)
        )

    def _without_room(self) -> Prepare | Shortage:
        job = self._job
        need = job.need.on_each
        if self._may_evict and self._could_start_elsewhere():
            return Prepare(evict=(job.server,))
        cards = self._cards
        budgets = [self._budget(card, after_the_job=True) for card in cards]
        awaited = [card for card in cards if card.waits_for_comfyui]
        # While a card changes hands, its reading cannot show that there will be no room.
        may_pass = any(map(self._snapshot.is_in_flux, awaited)) or bool(
            awaited and need and plan_load(need, job.card_count, budgets, list(self._movable))
        )
        is_barred = sum(not c.is_taken_by_comfyui() for c in cards) < job.card_count <= len(cards)
        return Shortage(
            may_pass or (is_barred and not (need and job.need.is_firm)),
            margin=max((budget.margin for budget in budgets), default=0),
        )

    def _could_start_elsewhere(self) -> bool:
        """A server that sleeps on a card which stays taken is stopped, and started on another."""
        if (start := self._job.instead_of_waking) is None:
            return False
        own = {card.key for card in self._cards}
        budgets = [
            card.budget(may_reclaim=True)
            for card in self._snapshot.usable(start.cards)
            if card.key not in own and not card.is_taken_by_comfyui()
        ]
        need = start.need.on_each or 0
        return bool(budgets and plan_load(need, start.card_count, budgets, list(self._movable)))


def _arriving(servers: list[ServerSnapshot]) -> tuple[ServerId, ...]:
    return tuple(each.id for each in servers if each.phase in ARRIVING)


def _evicting(victims: list[ServerSnapshot]) -> Prepare:
    if all(each.occupant.idle for each in victims):
        return Prepare(evict=tuple(each.id for each in victims))
    return Prepare(drain=tuple(each.id for each in victims if each.turn_is_over))
