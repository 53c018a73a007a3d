"""How much VRAM a started server needs, and which window it gets if Turnout chooses that."""

from collections.abc import Mapping

from proxy.config.flags import whole_cells
from proxy.fleet.backend import Backend
from proxy.fleet.lifecycle import ABSENT, Phase, WindowPlan
from proxy.hosting.load_job import VramNeed
from proxy.hosting.snapshot import Headroom
from proxy.modelfiles import fit_params
from proxy.modelfiles.memory import DRIVERS_SHARE, SHORTEST_WINDOW, USEFUL_WINDOW, VramEstimator

_WORTH_GROWING = (
    1.25  # A saved cache is lost when the window changes, so a small gain is not taken.
)


class Sizer:
    """Owns what has been measured and planned for one command. A new command gets a new one.

    A context is the value of `{context}`, which all slots may share. A window is what one request
    gets of it. Clients are offered the longest window that the server could have, but it may begin
    with a shorter one, if that spares an eviction.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._configured = backend.settings.vram
        self.measured = 0  # This is on each card, and stays 0 while the config's figure is enough.
        self.context = 0  # It was last started with this.
        self.needs_a_clear_card = False  # It has run out of memory beside others.
        self._is_unmeasurable = False  # It has run, and no reading showed it.
        self._checked: VramEstimator | None = None
        self._corrected: VramEstimator | None = None
        self._planned_for: object = None
        self._first_context = 0
        self._context_after_evictions = 0
        self._offered_context = 0
        self._offered_window: int | None = None
        self._has_room_to_grow = False

    # Memory

    @property
    def is_automatic(self) -> bool:
        return self._backend.settings.vram is None

    def need(self, configured: int | None, context: int = 0) -> VramNeed:
        settings = self._backend.settings
        if configured:
            return VramNeed(max(configured, self.measured))
        if self.needs_a_clear_card:
            return VramNeed(None)
        # With fixed cards and no `vram`, nobody has asked for a margin between servers.
        is_snug = not settings.place_on and "vram" not in settings.model_fields_set
        if self.measured:
            return VramNeed(self._measured_at(context), is_firm=not context, is_snug=is_snug)
        estimate = self._estimate(context)
        if estimate is None and self._is_unmeasurable:
            return VramNeed(0, is_firm=False)
        return VramNeed(estimate, is_firm=False, is_snug=is_snug)

    def follow_config(self) -> None:
        """A new `vram` is the operator's word against what was measured."""
        if self._configured != self._backend.settings.vram:
            self._configured = self._backend.settings.vram
            self.measured = 0

    def recall(self, measured: int, context: int) -> None:
        self.measured = measured
        self.context = context

    def note_start(self, context: int) -> None:
        if self.measured:
            self.measured = self._measured_at(context)
        self.context = context

    def note_measurement(self, size: int) -> None:
        self.measured = size

    def note_out_of_memory(self) -> None:
        self.needs_a_clear_card = True

    def note_loaded(self, *, is_unmeasurable: bool) -> None:
        self._is_unmeasurable = is_unmeasurable
        self.needs_a_clear_card &= not (self.measured or is_unmeasurable)

    @property
    def wants_checking(self) -> bool:
        """Whether llama.cpp's own reckoning should be asked for before a start."""
        estimator = self._backend.command.estimator
        is_a_guess = self.is_automatic and not self.measured
        return is_a_guess and estimator is not None and estimator is not self._checked

    async def check(self, environment: Mapping[str, str]) -> None:
        estimator = self._backend.command.estimator
        corrected = None
        try:
            if estimator:
                corrected = await fit_params.corrected(estimator, self.context_for(0), environment)
        finally:
            self._checked = estimator
            self._corrected = corrected

    @property
    def _estimator(self) -> VramEstimator | None:
        estimator = self._backend.command.estimator
        return (self._corrected or estimator) if estimator is self._checked else estimator

    def _estimate(self, context: int) -> int | None:
        estimator = self._estimator
        if estimator is None or not estimator.is_sound:
            return None
        return estimator.at(context).total // (self._backend.settings.card_count or 1)

    def first_window(self, context: int) -> int | None:
        estimator = self._estimator
        return _window_of(estimator, context) if estimator else self._backend.command.limits.window

    def _measured_at(self, context: int) -> int:
        change = (self._estimate(context) or 0) - (self._estimate(self.context) or 0)
        return max(self.measured + change, 1)

    # The window

    @property
    def is_planned(self) -> bool:
        return self._planned_for is not None

    @property
    def offers_a_window(self) -> bool:
        return bool(self._offered_window or self._backend.command.limits.window)

    def plan(self, headroom: Headroom, *, has_process: bool) -> None:
        """It goes on offering the longest window that it could have had, if its cards hold that."""
        backend = self._backend
        estimator = self._estimator
        given = self.context
        inputs = (estimator, headroom, has_process, given, self.measured)
        if inputs == self._planned_for:
            return
        self._planned_for = inputs
        if estimator is None or (estimator.flags.context and not estimator.flags.has_open_window):
            self._offered_window = None
        elif estimator.flags.has_open_window:
            pools = estimator.flags.pools
            useful = min(estimator.longest_window(backend.settings.context), USEFUL_WINDOW) * pools
            spare, now, at_most = (self._largest_within(estimator, room) for room in headroom)
            fitting = self._context_after_evictions = now or useful
            # A useful window beside the others is better than a longer one in their place.
            first = spare if spare and spare >= useful else fitting
            self._first_context = given if given <= first < given * _WORTH_GROWING else first
            before = min(max(self._offered_context, given), at_most or fitting)
            self._offered_context = max(fitting, before, given * has_process)
            self._offered_window = _window_of(estimator, self._offered_context)
            self._has_room_to_grow = bool(now and now > given)
        elif not has_process:
            # Left to itself, llama-server shortens the window until it fits.
            fits = not estimator.on_cards or estimator.at().total <= headroom.now
            trained = estimator.model.trained_window
            self._offered_window = estimator.flags.window(trained) if fits else None

    def window_in(self, phase: Phase) -> WindowPlan:
        estimator = self._estimator
        offered = self._offered_window
        if estimator is None or not estimator.flags.has_open_window:
            return WindowPlan(offered)
        if phase in ABSENT:
            return WindowPlan(offered, is_newer_than_its_report=True)
        present = _window_of(estimator, self.context) if self.context else None
        if not offered or (present and present >= offered):
            return WindowPlan(present, phase is Phase.STARTING)
        return WindowPlan(present, phase is Phase.STARTING, offered, self._has_room_to_grow)

    def context_for(self, longest_request: int) -> int:
        """A request that the server was offered for must fit, however slowly."""
        estimator = self._estimator
        if estimator is None or not estimator.flags.has_open_window:
            return 0
        steps = -(-longest_request // SHORTEST_WINDOW)
        window = min(steps * SHORTEST_WINDOW, self._offered_window or 0)
        needed = whole_cells(window) * estimator.flags.pools
        if needed <= self._first_context:
            return self._first_context
        return max(self._context_after_evictions, needed)

    def _largest_within(self, estimator: VramEstimator, room: int) -> int | None:
        settings = self._backend.settings
        if self.measured:
            room -= self.measured * (settings.card_count or 1) - estimator.at(self.context).total
        elif estimator.on_cards:
            room -= DRIVERS_SHARE * settings.card_count
        return estimator.largest_context(room, settings.context)


def _window_of(estimator: VramEstimator, context: int) -> int | None:
    return estimator.flags.with_context(context).window(estimator.model.trained_window)
