"""Getting a request a slot on a backend that can hold it, or the reason why there is none."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from proxy.chat.request import Request
from proxy.cluster.slots import ClusterSlots
from proxy.context.counter import TokenCounter
from proxy.core.descriptors import SHORTAGE
from proxy.core.errors import ApiError
from proxy.core.tasks import wait_at_most
from proxy.engines.failures import Cause
from proxy.fleet.catalog import Catalog, Model
from proxy.fleet.fleet import Fleet
from proxy.relay.capabilities import not_capable, would_ignore
from proxy.relay.draft import Draft
from proxy.relay.overflow import overflow_error, truncated
from proxy.relay.record import Action, Attempt, Record, Step, Wait
from proxy.scheduling.queue import Claim, Lease, Waiter
from proxy.scheduling.scheduler import Scheduler

_RETRY_AFTER = 5


def error_for(attempt: Attempt) -> ApiError:
    backend, failure = attempt.target.backend.name, attempt.failure
    if failure is None:
        message = f"backend {backend} is being given a longer window. Try again shortly"
        return ApiError(503, "no_backend", message, retry_after=_RETRY_AFTER)
    if failure.cause is Cause.NO_DESCRIPTORS:
        return ApiError(503, "out_of_descriptors", SHORTAGE, retry_after=_RETRY_AFTER)
    if failure.cause is Cause.TIMEOUT:
        return ApiError(504, "backend_timeout", f"backend {backend} timed out: {failure.message}")
    status = failure.status or 502
    if status < 500:
        message = f"backend {backend} refused the request: {failure.message}"
        wait = _RETRY_AFTER if status == 429 else None
        return ApiError(status, "backend_refused", message, retry_after=wait)
    return ApiError(502, "backend_failed", f"backend {backend} failed: {failure.message}")


def _listed(reasons: dict[str, str]) -> str:
    return "; ".join(f"{name}: {why}" for name, why in reasons.items())


def no_backend(model: Model, refused: list[Waiter]) -> ApiError:
    reasons = "; ".join(filter(None, (_listed(waiter.reasons) for waiter in refused)))
    files = ", ".join(entry.backend for entry in model.settings.backends if not model.targets)
    reasons = reasons or (
        f"the folders have no usable {files}" if files else "none of them lists it"
    )
    message = f"no backend can serve model {model.name} now ({reasons})"
    return ApiError(503, "no_backend", message, retry_after=_RETRY_AFTER)


def _claim(
    draft: Draft, asked: Model, catalog: Catalog, record: Record, refused: tuple[Waiter, ...]
) -> Claim:
    def renewed(newer: Catalog) -> Claim | None:
        model = newer.latest(draft.model)
        is_on_offer = not refused or any(
            f.name == model.name for f in newer.latest(asked).fallbacks
        )
        if not is_on_offer or (draft.dropped and newer.config is not catalog.config):
            return None
        return _claim(draft.on(model), asked, newer, record, refused)

    request, need_on = draft.request, partial(draft.need_on, record.attempts)
    who, what = (request.client, request.priority), (request.prefixes, draft.highest_limit)
    return Claim(draft.model, need_on, renewed, *who, record.began, *what, refused)


@dataclass(frozen=True)
class LeaseAcquirer:
    fleet: Fleet
    scheduler: Scheduler
    counter: TokenCounter
    sharing: ClusterSlots | None

    async def place(
        self, request: Request, model: Model, step: Step, record: Record
    ) -> tuple[Draft, Lease] | None:
        """The caller must release the lease. Raises ApiError, except for a mere follow-up."""
        record.waits.append(Wait(time.monotonic()))
        try:
            if self.sharing and not record.attempts:
                await self.sharing.prepare(request, model)
            while True:
                drafts = self._drafts(request, model, step, record)
                if placed := await self._place(drafts, record):
                    return placed
                await self.fleet.wait_for_first_probes()  # of the backends that a reload added
        except ApiError:
            if step.action is Action.FOLLOW_UP:
                return None
            if step.action is Action.RESUME:  # why it broke matters more than why it cannot go on
                raise error_for(record.attempts[-1]) from None
            raise
        finally:
            record.waits[-1].ended = time.monotonic()

    def _drafts(self, request: Request, model: Model, step: Step, record: Record) -> list[Draft]:
        """One for the model and each fallback, cut as far as its earlier attempts were."""
        latest = self.fleet.catalog.latest
        if not record.attempts and not (model := latest(model)).fallbacks:  # as most requests are
            return [Draft(request, model, step)]
        cut = {attempt.model.name: attempt.dropped for attempt in record.attempts}
        if step.action is Action.RESUME:  # another model cannot go on with this one's reply
            models = [record.attempts[-1].model]
        else:
            models = [model] if request.backend else [model, *latest(model).fallbacks]
        return [Draft(request, latest(each), step, cut.get(each.name, 0)) for each in models]

    async def _place(self, drafts: list[Draft], record: Record) -> tuple[Draft, Lease] | None:
        """None if things changed before it had a slot, which calls for a fresh look."""
        catalog, best_count = self.fleet.catalog, False
        while True:
            refused: list[Waiter] = []
            for draft in drafts:
                for target in draft.slow_to_mend(draft.model.unlike_targets):
                    await asyncio.to_thread(draft.fit_on, target)
                await draft.count_for_targets(self.counter, best=best_count)
                claim: Claim | None = _claim(draft, drafts[0].model, catalog, record, (*refused,))
                if claim and self.fleet.catalog is not catalog:
                    claim = claim.renewed(self.fleet.catalog)
                if claim is None:
                    return None
                waiter = await self._submit(claim, record)
                while self.sharing and await self._was_beaten_to_it(self.sharing, waiter):
                    if self.fleet.catalog is not catalog:
                        return None
                    waiter = await self._submit(waiter.claim, record)
                if waiter.lease:
                    return draft.on(waiter.claim.model), waiter.lease
                if waiter.must_look_afresh or self.fleet.catalog is not catalog:
                    return None
                refused.append(waiter)
            needs = [need for waiter in refused for need in waiter.needs.values()]
            lacks = [need.lack for need in needs if need.lack]
            if lacks and not drafts[0].may_lose_media:
                drafts = [draft.losing_media() for draft in drafts]
                continue
            if lacks and len(lacks) == len(needs):
                raise not_capable(drafts[0].model, lacks[0], drafts[0].request.path)
            able = [need for need in needs if not (need.lack or need.ignored)]
            if needs and not able:
                field = max(need.ignored for need in needs)
                raise would_ignore(drafts[0].model, field, drafts[0].body)
            too_small = [need.too_small for need in able]
            # If one that is away would fit, this is no overflow: agents would compact for good.
            fits_nowhere = any(too_small) and all(too_small)
            if fits_nowhere and (shorter := await self._truncated(drafts, record)):
                drafts = shorter
            elif any(too_small) and not best_count:
                best_count = True  # a refusal must rest on the real numbers
            elif failed := drafts[0].step.ruled_out:
                raise error_for(failed[-1])
            elif fits_nowhere:
                raise overflow_error(drafts, record.attempts, self.counter)
            else:
                raise no_backend(drafts[0].model, refused)

    async def _was_beaten_to_it(self, sharing: ClusterSlots, waiter: Waiter) -> bool:
        """By another replica. Its lease is then released, and its claim keeps its place."""
        if waiter.lease is None:
            return False
        is_confirmed = False
        try:
            is_confirmed = await sharing.confirm(waiter.claim, waiter.lease)
        finally:
            if not is_confirmed:
                self.scheduler.release(waiter.lease)
        return not is_confirmed

    async def wait_for_a_lease(self, claim: Claim) -> Waiter:
        """For a claim that is no client's request. The caller must release any lease."""
        return await self._submit(
            claim, Record("", "", began=claim.since, waits=[Wait(claim.since)])
        )

    async def _submit(self, claim: Claim, record: Record) -> Waiter:
        waiter = self.scheduler.submit(claim)
        if not waiter.is_settled:
            try:
                await self._wait(waiter, record)
            except BaseException:
                self.scheduler.withdraw(waiter)
                raise
        record.passed_over |= waiter.reasons
        if waiter.lease:
            record.passed_over.pop(waiter.lease.target.backend.name, None)
        return waiter

    async def _wait(self, waiter: Waiter, record: Record) -> None:
        config, changed = self.fleet.config, asyncio.Event()
        self.scheduler.when_changed(waiter, changed.set)
        record.waits[-1].waiter = waiter
        if self.sharing:
            self.sharing.note_waiting()
        try:
            is_new = not (record.attempts or (self.sharing and record.waits[-1].queued))
            if self.scheduler.queued > config.limits.max_queued and is_new:
                raise self._busy("the queue is full", waiter)
            timeout = config.timeouts.queue
            while not waiter.is_settled:
                if (left := timeout - record.queued - waiter.seconds_queued(time.monotonic())) <= 0:
                    if waiter.is_kept_off and waiter.obstacles:
                        self.scheduler.note_no_room(waiter, waiter.obstacles)
                    if waiter.is_settled:
                        break
                    raise self._busy(f"no slot came free within {timeout:g} s", waiter)
                changed.clear()
                if (holding_out := waiter.holds_out_until - time.monotonic()) > 0:
                    await wait_at_most(min(max(left, 0.05), holding_out), changed.wait())
                else:
                    self.scheduler.reconsider(waiter)
        finally:
            record.queued += waiter.seconds_queued(time.monotonic())
            record.starting += waiter.seconds_starting
            record.waits[-1] = record.waits[-1].with_its_waiter()

    def _busy(self, problem: str, waiter: Waiter) -> ApiError:
        reasons = _listed(self.scheduler.why_waiting(waiter))
        message = f"{problem} for model {waiter.claim.model.name} ({reasons}). Try again shortly"
        return ApiError(429, "queue_full", message, retry_after=_RETRY_AFTER)

    async def _truncated(self, drafts: list[Draft], record: Record) -> list[Draft] | None:
        for draft in drafts:
            may_cut = draft.model.settings.context.overflow == "truncate"
            may_cut = may_cut or draft.request.may_truncate
            able = (target for target in draft.model.targets if not draft.lack_on(target))
            usable = list(filter(self.scheduler.is_available, able))
            if may_cut and usable and draft.step.action is Action.BEGIN:
                largest = max(usable, key=lambda target: target.cap or 0)
                if cut := await truncated(draft, largest, record.attempts, self.counter):
                    return [cut if each is draft else each for each in drafts]
        return None
