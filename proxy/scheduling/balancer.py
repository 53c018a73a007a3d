"""What `balanced` adds to the predictions: the queue, trials, and conversations' homes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from proxy.chat.request import Request
from proxy.core.recent import Recent
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model
from proxy.prediction.forecaster import Forecast
from proxy.prediction.load_snapshot import Prediction
from proxy.scheduling.queue import Claim, Queue
from proxy.scheduling.ranking import Ranking, is_a_tie

_REMEMBERED_CONVERSATIONS = 20_000
# A conversation moves only for a gain that is large enough to outlast the move.
_WORTH_MOVING = 2 / 3
_FIRST_TRIAL = 3


@dataclass(slots=True)
class _Home:
    backend: Backend
    regret: float = 0.0  # seconds that its turns would have saved elsewhere, had it been there


@dataclass(slots=True)
class View:
    """How one claim sees its targets at one moment."""

    forecast: Forecast
    ranking: Ranking
    queues: Mapping[int, Queue] = field(default_factory=dict)  # by position
    rival: int | None = None  # where its conversation would do best, if it were cached there

    def on(self, position: int, cached: float | None = None) -> Prediction:
        prediction = self.forecast.on(position, cached)
        if (queue := self.queues.get(position)) is None:
            return prediction
        return prediction._replace(
            wait=prediction.wait + queue.seconds_ahead,
            to_others=prediction.to_others + queue.held_up * prediction.prefill,
        )


class Balancer:
    def __init__(self) -> None:
        self._homes: Recent[tuple[str, str, int | None], _Home] = Recent(_REMEMBERED_CONVERSATIONS)

    def view(
        self,
        claim: Claim,
        forecast: Forecast,
        queues: Mapping[int, Queue],
        suits: Callable[[int], bool],
    ) -> View:
        strategy, count = claim.model.settings.strategy, len(forecast.outlooks)
        standings, costs = [outlook.standing for outlook in forecast.outlooks], [0.0] * count
        view = View(forecast, Ranking(strategy, standings, costs), queues)
        if strategy != "balanced" or count < 2:
            return view
        if home := self._home_of(claim):
            view.ranking.home = claim.model.positions.get(home.backend)
        elif forecast.matches and claim.model.settings.affinity:
            view.ranking.home = forecast.own_position()
        if forecast.habits.rates is None:  # nothing is known of any of them
            return view
        costs[:] = forecast.totals()
        for position in queues:
            costs[position] = sum(view.on(position))
        if home and view.ranking.home is not None:
            _consider_moving(view, costs, view.ranking.home, home.regret)
        elif claim.prefixes.is_first_turn or not claim.model.settings.affinity:
            view.ranking.trial = _due_for_a_trial(view, suits)
        return view

    def note_pick(self, claim: Claim, view: View, pick: int, waited: float) -> None:
        if claim.prefixes.conversation is None or len(claim.model.targets) < 2:
            return
        backend, home = claim.model.targets[pick].backend, self._home_of(claim)
        if home is None or home.backend is not backend:
            self._homes.put(_key(claim, claim.model), _Home(backend))
        elif view.rival is not None and view.ranking.costs[pick] < math.inf:
            there = sum(view.on(view.rival, _cached_if_it_lived_there(view, view.rival)))
            saving = _WORTH_MOVING * (view.ranking.costs[pick] + waited) - there
            home.regret = max(home.regret + saving, 0)

    def move_home(self, request: Request, model: Model, backend: Backend) -> None:
        home = self._homes.get(key := _key(request, model))
        if home is None or home.backend is not backend:
            self._homes.put(key, _Home(backend))

    def _home_of(self, claim: Claim) -> _Home | None:
        prefixes = claim.prefixes
        if not claim.model.settings.affinity or prefixes.is_another_conversation:
            return None
        return self._homes.get(_key(claim, claim.model))


def _key(asker: Claim | Request, model: Model) -> tuple[str, str, int | None]:
    return asker.client, model.name, asker.prefixes.conversation


def _cached_if_it_lived_there(view: View, position: int) -> float:
    matches, cache = view.forecast.matches.values(), view.forecast.profiles[position].cache
    return max((stretches[-1].end for stretches in matches), default=0) * cache.chance_at(0)


def _consider_moving(view: View, costs: list[float], home: int, regret: float) -> None:
    """One miss is never worth one turn's gain, so the gains of earlier turns count toward it."""
    others = (position for position in range(len(costs)) if position != home)
    view.rival = rival = min(others, key=costs.__getitem__)
    if regret and costs[rival] < math.inf:
        settled_in = sum(view.on(rival, _cached_if_it_lived_there(view, rival)))
        if settled_in < _WORTH_MOVING * costs[home] and regret >= costs[rival] - settled_in:
            costs[rival] = settled_in


def _longest_idle(forecast: Forecast, suits: Callable[[int], bool]) -> int | None:
    turns = [outlook.idle_since for outlook in forecast.outlooks]
    if (oldest := min(turns)) == math.inf:
        return None
    if suits(position := turns.index(oldest)):  # nearly always, which spares the sorting
        return position
    idle = sorted((turn, position) for position, turn in enumerate(turns) if turn < math.inf)
    return next((position for _, position in idle if suits(position)), None)


def _due_for_a_trial(view: View, suits: Callable[[int], bool]) -> int | None:
    """The idle backend that was picked longest ago, if too little is known of it."""
    costs, forecast = view.ranking.costs, view.forecast
    if (position := _longest_idle(forecast, suits)) is None:
        return None
    profile, best = forecast.profiles[position], min(costs)
    loss = costs[position] - best
    if profile.speeds.is_settled or not profile.trials_left:
        if is_a_tie(best, costs[position]):
            return None
        price = max(loss, best) * profile.retrial * (len(costs) - 1)
    elif is_a_tie(0, best):  # nothing could be gained
        return None
    else:  # a prompt that is cached elsewhere makes it dear, and a cheaper one may come
        price = _FIRST_TRIAL * loss if forecast.matches and loss > best else 0
    return position if forecast.habits.seconds_served - profile.served_elsewhere >= price else None
