"""What `balanced` adds to the predictions: the queue, trials, and conversations' homes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from proxy.core.recent import Recent
from proxy.fleet.backend import Backend
from proxy.prediction.crowding import Crowding
from proxy.prediction.forecaster import Forecast
from proxy.prediction.load_snapshot import Prediction
from proxy.scheduling.claim import Claim
from proxy.scheduling.queue import QueueEstimate
from proxy.scheduling.ranking import Ranking, is_a_tie

_REMEMBERED_CONVERSATIONS = 20_000
# A conversation moves only for a gain that is large enough to outlast the move.
_WORTH_MOVING = 2 / 3
_FIRST_TRIAL = 3


@dataclass(slots=True)
class _Home:
    backend: Backend
    # Its turns would have saved this many seconds elsewhere, had it been there.
    regret: float = 0.0


@dataclass(slots=True)
class RankedTargets:
    """How one claim sees its targets at one moment."""

    forecast: Forecast
    ranking: Ranking
    queues: Mapping[int, QueueEstimate] = field(default_factory=dict)  # by position
    # Its conversation would do best at this position, if it were cached there.
    rival: int | None = None
    # It would push others out of the caches at these positions.
    crowded: Mapping[int, Crowding] = field(default_factory=dict)

    def on(self, position: int, cached: float | None = None) -> Prediction:
        prediction = self.forecast.on(position, cached)
        if (queue := self.queues.get(position)) is None:
            return prediction
        return prediction._replace(
            wait=prediction.wait + queue.seconds_ahead,
            to_others=prediction.to_others + queue.held_up * prediction.prefill,
        )


class Balancer:
    """Ranks a claim's targets. It owns each conversation's home, the backend that had it last."""

    def __init__(self) -> None:
        self._homes: Recent[tuple[str, str, int | None], _Home] = Recent(_REMEMBERED_CONVERSATIONS)

    def rank(
        self,
        claim: Claim,
        forecast: Forecast,
        queues: Mapping[int, QueueEstimate],
        suits: Callable[[int], bool],
    ) -> RankedTargets:
        strategy = claim.model.settings.strategy
        count = len(forecast.snapshots)
        tie_breaks = [snapshot.tie_break for snapshot in forecast.snapshots]
        costs = [0.0] * count
        ranked = RankedTargets(forecast, Ranking(strategy, tie_breaks, costs), queues)
        if strategy != "balanced" or count < 2:
            return ranked
        if home := self._home_of(claim):
            ranked.ranking.home = claim.model.positions.get(home.backend)
        elif forecast.matches and claim.model.settings.affinity:
            ranked.ranking.home = forecast.own_position()
        if forecast.model_stats.rates is None:  # Nothing is known of any of them.
            return ranked
        costs[:] = forecast.totals()
        for position in queues:
            costs[position] = sum(ranked.on(position))
        if home and ranked.ranking.home is not None:
            _consider_moving(ranked, costs, ranked.ranking.home, home.regret)
        elif claim.prefixes.is_first_turn or not claim.model.settings.affinity:
            ranked.ranking.trial = _due_for_a_trial(ranked, suits)
        return ranked

    def note_pick(self, claim: Claim, ranked: RankedTargets, pick: int, waited: float) -> None:
        if claim.prefixes.conversation is None or len(claim.model.targets) < 2:
            return
        backend = claim.model.targets[pick].backend
        home = self._home_of(claim)
        if home is None or home.backend is not backend:
            self._homes.put(_key(claim), _Home(backend))
        elif ranked.rival is not None and ranked.ranking.costs[pick] < math.inf:
            there = sum(ranked.on(ranked.rival, _cached_if_it_lived_there(ranked, ranked.rival)))
            saving = _WORTH_MOVING * (ranked.ranking.costs[pick] + waited) - there
            home.regret = max(home.regret + saving, 0)

    def move_home(self, claim: Claim, backend: Backend) -> None:
        home = self._homes.get(key := _key(claim))
        if home is None or home.backend is not backend:
            self._homes.put(key, _Home(backend))

    def _home_of(self, claim: Claim) -> _Home | None:
        prefixes = claim.prefixes
        if not claim.model.settings.affinity or prefixes.is_another_conversation:
            return None
        return self._homes.get(_key(claim))


def _key(claim: Claim) -> tuple[str, str, int | None]:
    return claim.client, claim.model.name, claim.prefixes.conversation


def _cached_if_it_lived_there(ranked: RankedTargets, position: int) -> float:
    matches = ranked.forecast.matches.values()
    cache = ranked.forecast.target_stats[position].cache
    return max((matched[-1].end for matched in matches), default=0) * cache.chance_at(0)


def _consider_moving(ranked: RankedTargets, costs: list[float], home: int, regret: float) -> None:
    """One miss is never worth one turn's gain, so the gains of earlier turns count toward it."""
    others = (position for position in range(len(costs)) if position != home)
    ranked.rival = rival = min(others, key=costs.__getitem__)
    if regret and costs[rival] < math.inf:
        settled_in = sum(ranked.on(rival, _cached_if_it_lived_there(ranked, rival)))
        if settled_in < _WORTH_MOVING * costs[home] and regret >= costs[rival] - settled_in:
            costs[rival] = settled_in


def _longest_idle(forecast: Forecast, suits: Callable[[int], bool]) -> int | None:
    turns = [snapshot.idle_since for snapshot in forecast.snapshots]
    if (oldest := min(turns)) == math.inf:
        return None
    # This nearly always holds, which spares the sorting.
    if suits(position := turns.index(oldest)):
        return position
    idle = sorted((turn, position) for position, turn in enumerate(turns) if turn < math.inf)
    return next((position for _, position in idle if suits(position)), None)


def _due_for_a_trial(ranked: RankedTargets, suits: Callable[[int], bool]) -> int | None:
    """The idle backend that was picked longest ago, if too little is known of it."""
    costs = ranked.ranking.costs
    forecast = ranked.forecast
    if (position := _longest_idle(forecast, suits)) is None:
        return None
    stats = forecast.target_stats[position]
    best = min(costs)
    loss = costs[position] - best
    if stats.speeds.is_settled or not stats.trials_left:
        if is_a_tie(best, costs[position]):
            return None
        price = max(loss, best) * stats.retrial * (len(costs) - 1)
    elif is_a_tie(0, best):  # Nothing could be gained.
        return None
    else:  # A prompt that is cached elsewhere makes a trial dear, and a cheaper one may come.
        price = _FIRST_TRIAL * loss if forecast.matches and loss > best else 0
    return (
        position if forecast.model_stats.seconds_served - stats.served_elsewhere >= price else None
    )
