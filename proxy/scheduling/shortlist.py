"""For a model with many backends: a few to weigh, so that a request costs the same at any size."""

import time
from itertools import islice

from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State
from proxy.gpus.monitor import GpuMonitor

MOST_WEIGHED = 8
# The less busy of two is nearly as good as the least busy of all.
_DRAWN = 2
_READINGS_KEPT_SECONDS = 1.0


def _is_free(target: Target) -> bool:
    backend = target.backend
    return (
        backend.has_free_slot
        and backend.enabled
        and backend.state is State.UP
        and target.facts.loaded
    )


class Shortlist:
    def __init__(self, model: Model, gpus: GpuMonitor) -> None:
        self._model = model
        self._gpus = gpus
        self._by_backend: dict[Backend | None, Target] = {t.backend: t for t in model.targets}
        self._pool = model.targets
        self._pool_expires = 0.0
        self._cursor = 0

    def draw(self, home: Backend | None) -> list[Target]:
        """Targets that could start a request now. `home` holds its conversation."""
        strategy = self._model.settings.strategy
        if strategy == "ordered":
            return list(islice(filter(_is_free, self._pool), 1))
        if strategy == "free_vram" and time.monotonic() >= self._pool_expires:
            self._keep_the_roomiest()
        drawn = []
        if strategy == "balanced" and (own := self._by_backend.get(home)) and _is_free(own):
            drawn.append(own)
        for _ in self._pool:
            self._cursor = (self._cursor + 1) % len(self._pool)
            target = self._pool[self._cursor]
            if _is_free(target) and target not in drawn:
                drawn.append(target)
                if len(drawn) == _DRAWN:
                    break
        return drawn

    def _keep_the_roomiest(self) -> None:
        free = {t: self._gpus.free_on_tightest(t.cards) or 0 for t in self._model.targets}
        most = max(free.values())
        self._pool = tuple(target for target in free if free[target] == most)
        self._pool_expires = time.monotonic() + _READINGS_KEPT_SECONDS
