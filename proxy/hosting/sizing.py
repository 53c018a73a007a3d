"""How much memory one backend's server needs, and which window it gets if Turnout chooses that."""

from typing import NamedTuple

from proxy.config.flags import whole_cells
from proxy.config.schema import GpuSettings
from proxy.fleet.backend import Backend
from proxy.modelfiles.memory import DRIVERS_SHARE, SHORTEST_WINDOW, Estimator

_WINDOW_WHERE_NONE_FITS = 16384
_WORTH_GROWING = 1.25  # a saved cache is lost when the window changes


class Size(NamedTuple):
    on_each: int | None  # of its cards; None while nothing is known
    is_firm: bool = True  # else it may be started into less
    is_snug: bool = False  # it needs no margin, unless the config sets one

    def margin_on(self, card: GpuSettings) -> int:
        return 0 if self.is_snug and "margin" not in card.model_fields_set else card.margin


class Space(NamedTuple):
    """For one server, over all of its cards."""

    now: int  # once everything has gone that can be made to
    at_most: int


class Sizing:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_unmeasurable = False  # it has run, and no reading showed it
        self.needs_a_clear_card = False  # it has run out of memory beside others
        self.checked: Estimator | None = None  # with llama.cpp's own reckoning
        self._fitting = 0
        self._planned_for: object = None

    @property
    def is_automatic(self) -> bool:
        return self._backend.settings.vram is None

    @property
    def wants_checking(self) -> bool:
        backend, estimator = self._backend, self._backend.estimator
        is_a_guess = self.is_automatic and not backend.measured_vram
        return (
            is_a_guess and bool(estimator and estimator.on_cards) and estimator is not self.checked
        )

    def size(self, configured: int | None, context: int = 0) -> Size:
        backend, estimate = self._backend, self._estimate(context)
        if configured:
            return Size(max(configured, backend.measured_vram))
        if self.needs_a_clear_card:
            return Size(None)
        # With fixed cards and no `vram`, nobody has asked for a margin between servers.
        is_snug = not backend.settings.place_on and "vram" not in backend.settings.model_fields_set
        if backend.measured_vram:
            return Size(self._measured_at(context), is_firm=not context, is_snug=is_snug)
        if estimate is None and self.is_unmeasurable:
            return Size(0, is_firm=False)
        return Size(estimate, is_firm=False, is_snug=is_snug)

    def _estimate(self, context: int) -> int | None:
        estimator = self._backend.estimator
        if estimator is None or not estimator.is_sound:
            return None
        return estimator.at(context).total // (self._backend.settings.card_count or 1)

    def _measured_at(self, context: int) -> int:
        backend = self._backend
        then, now = (self._estimate(each) or 0 for each in (backend.given_context, context))
        return max(backend.measured_vram + now - then, 1)

    def note_start(self, context: int) -> None:
        if self._backend.measured_vram:
            self._backend.measured_vram = self._measured_at(context)
        self._backend.given_context = context

    def plan_window(self, space: Space) -> None:
        """While it is stopped, it goes on offering the window that it had, if its cards can."""
        backend, estimator = self._backend, self._backend.estimator
        given = backend.given_context
        inputs = (estimator, space, given, backend.measured_vram, backend.facts, backend.told)
        if estimator is None or inputs == self._planned_for:
            return
        self._planned_for, flags = inputs, estimator.flags
        if flags.has_open_window:
            fitting = self._largest_within(estimator, space.now)
            self._fitting = given if given <= fitting < given * _WORTH_GROWING else fitting
            offered = max(self._fitting, min(given, self._largest_within(estimator, space.at_most)))
            backend.offer(flags.with_context(offered).window(estimator.model.trained_window))
        elif not flags.number("--ctx-size") and not backend.facts.models:
            # Left to itself, llama-server shortens the window until it fits.
            fits = not estimator.on_cards or estimator.at().total <= space.now
            backend.offer(flags.window(estimator.model.trained_window) if fits else None)

    def context_for(self, longest_request: int) -> int:
        """What fills in `{context}`. A request that it has taken on must fit, however slowly."""
        backend, estimator = self._backend, self._backend.estimator
        if estimator is None or not estimator.flags.has_open_window:
            return 0
        steps = -(-longest_request // SHORTEST_WINDOW)
        needed = min(steps * SHORTEST_WINDOW, backend.told.window or 0)
        return max(self._fitting, whole_cells(needed) * estimator.flags.pools)

    def _largest_within(self, estimator: Estimator, room: int) -> int:
        backend, limit = self._backend, self._backend.settings.context
        if backend.measured_vram:
            measured = backend.measured_vram * (backend.settings.card_count or 1)
            room -= measured - estimator.at(backend.given_context).total
        elif estimator.on_cards:
            room -= DRIVERS_SHARE * backend.settings.card_count
        otherwise = min(estimator.longest_window(limit), _WINDOW_WHERE_NONE_FITS)
        return estimator.largest_context(room, limit) or otherwise * estimator.flags.pools
