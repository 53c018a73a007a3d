"""The one loop that carries a request through its attempts."""

from collections.abc import Callable
from dataclasses import dataclass

import httpx

from proxy.activity import Activity
from proxy.alarms import Alarms
from proxy.config.schema import Config
from proxy.context.counter import TokenCounter
from proxy.engines.failures import Cause, Failure
from proxy.errors import ApiError
from proxy.fleet.catalog import Route, Target
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.log import Hints
from proxy.metrics import Metrics
from proxy.relay.attempt import Attempt
from proxy.relay.job import Failed, Job
from proxy.relay.meter import Meter
from proxy.relay.placement import Placement, error_for
from proxy.relay.sizing import Fitted, Sizer
from proxy.relay.steps import Step, next_step
from proxy.routing.dispatcher import Dispatcher

_STATES_WORTH_WAITING_FOR = (State.LOADING, State.STOPPED)


@dataclass(frozen=True, slots=True)
class Services:
    """What every request shares."""

    fleet: Fleet
    dispatcher: Dispatcher
    counter: TokenCounter
    transport: httpx.AsyncBaseTransport
    metrics: Metrics
    activity: Activity
    alarms: Alarms
    hints: Hints


class Exchange:
    def __init__(
        self,
        services: Services,
        config: Config,
        route: Route,
        job_for: Callable[[Route], Job],
        meter: Meter,
    ) -> None:
        self._services = services
        self._config = config
        self._meter = meter
        self._placement = Placement(
            route, job_for, services.dispatcher, services.counter, services.fleet, config, meter
        )
        self._sent: Fitted | None = None
        self._suspects: list[tuple[Target, Failure]] = []
        self._counted: set[str] = set()

    async def run(self) -> None:
        """Leaves the reply on the job's channel, or raises ApiError."""
        job: Job | None = None
        failures = 0
        try:
            sizer, target = await self._placement.acquire()
            while True:
                job = sizer.job
                failure = await self._attempt(sizer, target)
                # Overflows are bounded by themselves: each rules out a target or a limit.
                failures += failure is not None and failure.cause is not Cause.OVERFLOW
                step = next_step(job.progress(failure), failure, failures)
                if step is Step.FINISH:
                    job.finish()
                    return
                if step is Step.FOLLOW_UP:
                    job.follow_up()
                    continue
                assert failure is not None
                if step is Step.FAIL:
                    raise error_for(target.backend.name, failure)
                sizer, target = await self._move_on(step, sizer, target, failure)
        except ApiError:
            if job:
                job.abandon()
            raise
        finally:
            self._placement.release()

    async def _attempt(self, sizer: Sizer, target: Target) -> Failure | None:
        job = sizer.job
        self._sent = None
        self._meter.begin_attempt(target)
        job.begin_attempt(target)
        job.channel.headers["x-turnout-backend"] = target.backend.name
        try:
            self._sent = fitted = await sizer.fit(target)
            if not job.is_continuing:
                self._report_changes(sizer, fitted)
            attempt = Attempt(job, target, self._config.limits)
            failure = await attempt.run(self._services.transport, fitted.body)
        except Failed as failed:
            failure = failed.failure
        finally:
            self._count_prompt(job, target)
        job.end_attempt(failure)
        self._judge(target, failure)
        return failure

    async def _move_on(
        self, step: Step, sizer: Sizer, target: Target, failure: Failure
    ) -> tuple[Sizer, Target]:
        job, placement = sizer.job, self._placement
        if failure.cause is Cause.OVERFLOW and step is Step.RETRY:
            sizer.note_overflow(target, failure, self._sent)
        elif failure.cause is Cause.POOL_FULL:
            placement.wants_whole_pool = True
        elif target.backend.state not in _STATES_WORTH_WAITING_FOR:
            placement.rule_out(target, failure)
        if step is Step.RESUME:
            job.resume()
            placement.stay_with(job.route)
        else:
            job.restart()
        placement.release()
        try:
            moved = await placement.acquire()
        except ApiError:
            if step is Step.RESUME:  # why it broke matters more than why it cannot go on
                raise error_for(target.backend.name, failure) from None
            raise
        self._meter.retry(failure)
        if failure.cause is Cause.OVERFLOW and moved[1] is not target:
            self._count_once(job, "reroute")
        return moved

    def _report_changes(self, sizer: Sizer, fitted: Fitted) -> None:
        job, changes = sizer.job, []
        if fitted.limit is not None and fitted.limit != fitted.requested:
            requested = "none" if fitted.requested is None else fitted.requested
            changes.append(f"max_tokens={fitted.limit}; requested={requested}")
            if fitted.requested is not None:
                self._meter.notes["clamped_to"] = fitted.limit
                self._count_once(job, "clamp")
        if sizer.dropped_messages:
            changes.append(f"dropped_messages={sizer.dropped_messages}")
            self._meter.notes["dropped_messages"] = sizer.dropped_messages
            self._count_once(job, "truncate")
        job.channel.headers.pop("x-turnout-context", None)
        if changes:
            job.channel.headers["x-turnout-context"] = "; ".join(changes)

    def _count_once(self, job: Job, action: str) -> None:
        if action not in self._counted:
            self._counted.add(action)
            self._meter.context_action(job.route.name, action)

    def _count_prompt(self, job: Job, target: Target) -> None:
        counter, prompt = self._services.counter, self._sent and self._sent.prompt
        if job.usage and job.usage.prompt:
            self._meter.prompt(job.usage.prompt, job.usage.cached)
            if prompt:
                counter.learn(prompt, target, job.usage.prompt)
        elif prompt and job.has_output:  # it broke off, or this server reports no usage
            self._meter.guessed_prompt = counter.best_guess(prompt, target)

    def _judge(self, target: Target, failure: Failure | None) -> None:
        """Tell a backend's health what this attempt showed about it."""
        backend, fleet = target.backend, self._services.fleet
        if failure is None:
            backend.health.request_succeeded()
            # A twin took the same request, so those errors were not the client's doing.
            while self._suspects:
                suspect, error = self._suspects.pop()
                if suspect.vocabulary == target.vocabulary:
                    suspect.backend.health.request_failed(f"HTTP {error.status}")
                    fleet.health_changed(suspect.backend)
            return
        match failure.cause:
            case Cause.UNREACHABLE:
                backend.health.request_was_refused(failure.message)
            case Cause.LOADING:
                backend.health.loading()
            case Cause.BROKEN | Cause.TIMEOUT if not failure.while_serving_others:
                backend.health.request_failed(failure.message)
                backend.probe_now.set()
            case Cause.ERROR:
                self._suspects.append((target, failure))
            case Cause.POOL_FULL if not backend.shares_context:
                backend.ran_out_of_shared_context()
                self._services.hints.give(
                    f"the slots of backend {backend.name} share one pool of tokens, which ran out. "
                    "It now admits by tokens; set `shared_context: true` to do so from the start"
                )
        fleet.health_changed(backend)
