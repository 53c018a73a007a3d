"""How much memory one backend's server needs, and which window it gets if Turnout chooses that."""

from typing import NamedTuple

from proxy.config.flags import whole_cells
from proxy.config.schema import GpuSettings
from proxy.fleet.backend import Backend
from proxy.modelfiles.memory import DRIVERS_SHARE, SHORTEST_WINDOW, VramEstimator

_USEFUL_WINDOW = 16384
_WORTH_GROWING = 1.25  # a saved cache is lost when the window changes


class VramNeed(NamedTuple):
    on_each: int | None  # of its cards; None while nothing is known
    is_firm: bool = True  # else it may be started into less
    is_snug: bool = False  # it needs no margin, unless the config sets one

    def margin_on(self, card: GpuSettings) -> int:
        return 0 if self.is_snug and "margin" not in card.model_fields_set else card.margin


class Headroom(NamedTuple):
    """For one server, over all of its cards."""

    spare: int  # with nothing evicted
    now: int  # once everything has gone that can be made to
    at_most: int


class Sizer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.is_unmeasurable = False  # it has run, and no reading showed it
        self.needs_a_clear_card = False  # it has run out of memory beside others
        self.checked: VramEstimator | None = None  # with llama.cpp's own reckoning
        # Values of `{context}`: to begin with, once room has been made, and for clients to see.
        self._first = self._fitting = self._offered = 0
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

    def size(self, configured: int | None, context: int = 0) -> VramNeed:
        backend, estimate = self._backend, self._estimate(context)
        if configured:
            return VramNeed(max(configured, backend.measured_vram))
        if self.needs_a_clear_card:
            return VramNeed(None)
        # With fixed cards and no `vram`, nobody has asked for a margin between servers.
        is_snug = not backend.settings.place_on and "vram" not in backend.settings.model_fields_set
        if backend.measured_vram:
            return VramNeed(self._measured_at(context), is_firm=not context, is_snug=is_snug)
        if estimate is None and self.is_unmeasurable:
            return VramNeed(0, is_firm=False)
        return VramNeed(estimate, is_firm=False, is_snug=is_snug)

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
        self._backend.given_context, self._backend.outgrown_by = context, 0
        if context and (estimator := self._backend.estimator):
            flags, trained = estimator.flags.with_context(context), estimator.model.trained_window
            self._backend.expect_window(flags.window(trained))

    @property
    def is_planned(self) -> bool:
        return self._planned_for is not None or self._backend.estimator is None

    def plan_window(self, space: Headroom, *, is_running: bool) -> None:
        """It goes on offering the longest window that it could have had, if its cards hold that."""
        backend, estimator = self._backend, self._backend.estimator
        given, learned = backend.given_context, (backend.measured_vram, backend.facts, backend.told)
        inputs = (estimator, space, is_running, given, learned)
        if estimator is None or inputs == self._planned_for:
            return
        self._planned_for, flags, trained = inputs, estimator.flags, estimator.model.trained_window
        if flags.has_open_window:
            useful = min(estimator.longest_window(backend.settings.context), _USEFUL_WINDOW)
            spare, now, at_most = (self._largest_within(estimator, room) for room in space)
            self._fitting = now or useful * flags.pools
            # A useful window beside the others is better than a longer one in their place.
            first = spare if spare and spare >= useful * flags.pools else self._fitting
            self._first = given if given <= first < given * _WORTH_GROWING else first
            before = min(max(self._offered, given), at_most or self._fitting)
            self._offered = max(self._fitting, before, given * is_running)
            window = flags.with_context(self._offered).window(trained)
            is_short = is_running and window != flags.with_context(given).window(trained)
            backend.has_room_to_grow = bool(now and now > given)
            backend.offer(window, is_running=is_running, needs_a_restart=is_short)
        elif not flags.context and not backend.facts.models and not is_running:
            # Left to itself, llama-server shortens the window until it fits.
            fits = not estimator.on_cards or estimator.at().total <= space.now
            backend.offer(flags.window(trained) if fits else None)

    def context_for(self, longest_request: int) -> int:
        """What fills in `{context}`. A request that it has taken on must fit, however slowly."""
        backend, estimator = self._backend, self._backend.estimator
        if estimator is None or not estimator.flags.has_open_window:
            return 0
        steps = -(-max(longest_request, backend.outgrown_by) // SHORTEST_WINDOW)
        window = min(steps * SHORTEST_WINDOW, backend.told.window or 0)
        needed = whole_cells(window) * estimator.flags.pools
        return self._first if needed <= self._first else max(self._fitting, needed)

    def _largest_within(self, estimator: VramEstimator, room: int) -> int | None:
        backend, limit = self._backend, self._backend.settings.context
        if backend.measured_vram:
            measured = backend.measured_vram * (backend.settings.card_count or 1)
            room -= measured - estimator.at(backend.given_context).total
        elif estimator.on_cards:
            room -= DRIVERS_SHARE * backend.settings.card_count
        return estimator.largest_context(room, limit)
