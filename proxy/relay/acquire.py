"""Getting a request a lease on a target that can hold it, or the reason why there is none."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from proxy.chat.request import Request
from proxy.context.counter import TokenCounter
from proxy.core.errors import ApiError
from proxy.fleet.catalog import Catalog, Model
from proxy.fleet.fleet import Fleet
from proxy.relay.capabilities import not_capable, would_ignore
from proxy.relay.draft import Draft
from proxy.relay.overflow import overflow_error, truncated
from proxy.relay.record import Action, Record, Step
from proxy.relay.refusals import error_for, no_backend, raise_if_too_busy
from proxy.scheduling.claim import Claim, Lease, Refusal, RefusalCause
from proxy.scheduling.scheduler import Scheduler
from proxy.scheduling.wait import Wait


def _claim(
    draft: Draft, asked: Model, catalog: Catalog, record: Record, refused: tuple[Refusal, ...]
) -> Claim:
    def renewed(newer: Catalog) -> Claim | None:
        fallbacks = (each.name for each in newer.latest(asked).fallbacks)
        is_on_offer = not refused or draft.model.name in fallbacks
        if not is_on_offer or (draft.dropped and newer.config is not catalog.config):
            return None
        return _claim(draft.on(newer.latest(draft.model)), asked, newer, record, refused)

    request = draft.request
    waits = record.waits
    return Claim(
        catalog,
        draft.model,
        partial(draft.need_on, record.attempts),
        renewed,
        waits[-1],
        record.first_claimed,
        request.client,
        request.priority,
        request.prefixes,
        draft.terms.highest_limit,
        is_retry=bool(record.attempts),
        queued_before=record.queued - waits[-1].queued if len(waits) > 1 else 0,
        refused=refused,
    )


@dataclass(frozen=True)
class LeaseAcquirer:
    """Drafts a request for its model and each fallback, and claims a slot for each in turn.

    The scheduler does all of the waiting. When every model refuses, this tries once more with
    something changed: fewer images, fewer messages, or an exact count.
    """

    fleet: Fleet
    scheduler: Scheduler
    counter: TokenCounter

    async def acquire(
        self,
        request: Request,
        model: Model,
        step: Step,
        record: Record,
        on_sleeper: Callable[[], None] | None,
    ) -> tuple[Draft, Lease] | None:
        """The caller must release the lease. Raises ApiError, except for a mere follow-up.

        `on_sleeper` is called if the request has to wait for a machine to wake.
        """
        record.waits.append(wait := Wait(time.monotonic(), on_sleeper))
        record.first_claimed = record.first_claimed or self.scheduler.now()
        try:
            while True:
                if found := await self._acquire(self._drafts(request, model, step, record), record):
                    return found
                await self.fleet.wait_for_first_probes()  # A reload may have added backends.
        except ApiError:
            if step.action is Action.FOLLOW_UP:
                return None
            if step.action is Action.RESUME:  # Why it broke matters more than why it cannot go on.
                raise error_for(record.attempts[-1]) from None
            raise
        finally:
            wait.end(time.monotonic())

    def _drafts(self, request: Request, model: Model, step: Step, record: Record) -> list[Draft]:
        """Drafts for the model and each fallback, cut as far as its earlier attempts were."""
        latest = self.fleet.catalog.latest
        model = latest(model)
        if not (record.attempts or model.fallbacks):
            return [Draft(request, model, step)]
        cut = {attempt.model.name: attempt.dropped for attempt in record.attempts}
        if step.action is Action.RESUME:  # Another model cannot go on with this one's reply.
            models = [record.attempts[-1].model]
        else:
            models = [model] if request.backend else [model, *model.fallbacks]
        return [Draft(request, latest(each), step, cut.get(each.name, 0)) for each in models]

    async def _acquire(self, drafts: list[Draft], record: Record) -> tuple[Draft, Lease] | None:
        """Returns None if the catalog has changed, so that a refusal may no longer hold."""
        catalog = self.fleet.catalog
        is_exact = False
        while True:
            refusals: tuple[Refusal, ...] = ()
            for draft in drafts:
                for target in draft.model.unlike_targets:
                    if draft.is_slow_to_fit(target):
                        await asyncio.to_thread(draft.fit_on, target)
                await draft.count_for_targets(self.counter, best=is_exact)
                claim = _claim(draft, drafts[0].model, catalog, record, refusals)
                outcome = await self.scheduler.acquire(claim)
                if isinstance(outcome, Lease):
                    record.passed_over |= outcome.reasons
                    record.passed_over.pop(outcome.target.backend.name, None)
                    return draft.on(outcome.model), outcome
                raise_if_too_busy(outcome)
                record.passed_over |= outcome.reasons
                if outcome.cause is RefusalCause.STALE or self.fleet.catalog is not catalog:
                    return None
                refusals += (outcome,)
            drafts, is_exact = await self._another_try(drafts, refusals, record, is_exact)

    async def _another_try(
        self, drafts: list[Draft], refusals: tuple[Refusal, ...], record: Record, is_exact: bool
    ) -> tuple[list[Draft], bool]:
        """The drafts to try next, and whether to count them exactly. Raises ApiError if none."""
        first = drafts[0]
        needs = [need for refusal in refusals for need in refusal.needs.values()]
        lacks = [need.lack for need in needs if need.lack]
        if lacks and not first.may_lose_media:
            return [draft.losing_media() for draft in drafts], is_exact
        if lacks and len(lacks) == len(needs):
            raise not_capable(first.model, lacks[0], first.request.path)
        too_small = [need.too_small for need in needs if not (need.lack or need.ignored)]
        if needs and not too_small:
            raise would_ignore(first.model, max(need.ignored for need in needs), first.terms.body)
        # If a target that is away would fit, this is no overflow: agents would compact for good.
        fits_nowhere = any(too_small) and all(too_small)
        if fits_nowhere and (shorter := await self._truncated(drafts, record)):
            return shorter, is_exact
        if any(too_small) and not is_exact:
            return drafts, True  # A refusal must rest on the real numbers.
        if failed := first.step.ruled_out:
            raise error_for(failed[-1])
        if fits_nowhere:
            raise overflow_error(drafts, record.attempts, self.counter)
        raise no_backend(first.model, (refusal.reasons for refusal in refusals))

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
