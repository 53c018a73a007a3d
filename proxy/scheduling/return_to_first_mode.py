"""When a model with `strategy: ordered` goes back to the first backend in its list."""

from proxy.fleet.backend import Backend
from proxy.scheduling.claim import Claim

_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


def mode_to_return_to(claim: Claim, now: float) -> Backend | None:
    """The first backend that suits the claim, if a later one has taken its place and is idle."""
    model = claim.model
    if model.settings.strategy != "ordered" or not any(t.needs_room for t in model.targets):
        return None
    needs = {target: claim.need_on(target) for target in model.targets}
    suitable = [t for t, need in needs.items() if not need.unsuitable and t.backend.enabled]
    first = next((target for target in suitable if needs[target].roomy), None)
    if first is None or not first.needs_room or first.backend.lifecycle.start_failure:
        return None
    loaded = [target.backend for target in suitable if not target.needs_room]
    load_seconds = first.backend.lifecycle.measurements.load_seconds
    pause = min(max(_SHORTEST_PAUSE, load_seconds), _LONGEST_PAUSE)
    are_pausing = all(
        (each.settings.command or each.settings.sleep)
        and not each.in_flight
        and now - each.last_used >= pause
        for each in loaded
    )
    return first.backend if loaded and are_pausing else None
