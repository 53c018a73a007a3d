"""Measuring what one process takes on its cards."""

from collections.abc import Callable

from proxy.config.values import format_size
from proxy.core.log import logger
from proxy.fleet.backend import Backend
from proxy.gpus.cards import Card
from proxy.hosting.load_job import Begin, VramNeed
from proxy.hosting.sizing import Sizer
from proxy.hosting.snapshot import NamedCard
from proxy.hosting.vram_ledger import NOTICEABLE

_TOLERANCE = 1.02
_NEARLY_FULL = 2 << 30  # llama-server leaves 1 GiB free when it keeps layers on the CPU.


def _taken_by_one(before: Card, after: Card) -> int:
    """How far free memory fell, unless several processes had a hand in that."""
    earlier = {holder.pid: holder.size or 0 for holder in before.holders}
    grown = [h for h in after.holders if (h.size or 0) - earlier.get(h.pid, 0) > NOTICEABLE // 2]
    if before.free is None or after.free is None or len(grown) > 1:
        return 0
    return before.free - after.free


class VramMeter:
    """Owns the figures of one process, and tells its sizer when it takes more than was planned."""

    def __init__(
        self,
        backend: Backend,
        sizer: Sizer,
        where: Begin,
        need: VramNeed,
        owns: Callable[[int], bool],
    ) -> None:
        self._backend = backend
        self._sizer = sizer
        self._owns = owns
        self._may_have_shrunk = where.is_crowded or bool(
            backend.command.flags and need.on_each is None
        )
        all_that_is_free = max((card.reading.free or 1 for card in where.cards), default=0)
        planned = need.on_each or 0
        if where.is_crowded:
            planned = min(planned, all_that_is_free)
        self.may_take = all_that_is_free if need.on_each is None else planned
        self.while_loaded = {card.key: planned for card in where.cards}
        self.right_now: dict[str, int] = {}  # This is known only where the driver names processes.

    def read(self, before: NamedCard, now: Card, *, by_difference: bool) -> None:
        """It goes by the processes where the driver names them, or else by how far `free` fell."""
        used = sum(holder.size or 0 for holder in now.holders if self._owns(holder.pid))
        if now.holders or before.key in self.right_now:
            self.right_now[before.key] = used
        if not used and by_difference:
            used = _taken_by_one(before.reading, now)
        if used > 0:
            self.while_loaded[before.key] = used
            self._compare_with_the_plan(before, used)

    def _compare_with_the_plan(self, before: NamedCard, used: int) -> None:
        name = self._backend.name
        configured = self._backend.settings.vram
        sizer = self._sizer
        planned = max(configured or 0, sizer.measured)
        room = (before.reading.free or used + before.settings.margin) - before.settings.reserve
        if sizer.is_automatic and self._may_have_shrunk and room - used < _NEARLY_FULL:
            return  # It may have taken less than it wants.
        # It has been seen to fit into that room, so the margin must not bar it from there.
        needed = min(used, room - sizer.need(configured).margin_on(before.settings))
        if used <= planned * _TOLERANCE or needed <= planned:
            return
        sizer.note_measurement(needed)
        uses = f"backend {name} uses {format_size(used)} on {before.name}"
        if sizer.is_automatic:
            logger.info("%s", uses)
        else:
            logger.warning(
                "%s, more than the %s planned for it. Turnout plans with that from now on; set its "
                "`vram` to keep it",
                uses,
                format_size(planned),
            )
