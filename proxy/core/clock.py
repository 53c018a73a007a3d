"""The type of a clock, for the parts that are given one so that tests can skip ahead."""

from collections.abc import Callable

# It gives seconds that never go back, and runs at the pace of the event loop's timers.
Clock = Callable[[], float]
