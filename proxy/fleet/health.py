"""Whether a backend can serve, from its probes and from real requests."""

from enum import StrEnum

_STRIKES = 3
_SLOW_PROBES = 3
_LONGEST_PAUSE_WHEN_UNREACHABLE = 8.0
_LONGEST_PAUSE_WHEN_FAILING = 30.0


class State(StrEnum):
    UNPROBED = "unprobed"
    STOPPED = "stopped"  # Turnout starts it when it is needed.
    ASLEEP = "asleep"  # Turnout wakes it when it is needed.
    LOADING = "loading"
    UP = "up"
    DOWN = "down"


class Health:
    """
    any state --good probe--> UP        UP --3 failed requests in a row--> DOWN
    any state --"loading"---> LOADING   UP --3 slow probes while idle----> DOWN
    any state --refused-----> DOWN
    """

    def __init__(self) -> None:
        self.state = State.UNPROBED
        self.reason = ""
        # Counts every read from a reply, so that a probe can tell that traffic flowed meanwhile.
        self.signs_of_life = 0
        self.has_lost_its_gpu = False  # It is set only for a process that Turnout can start again.
        self.has_served = False  # It has served a request since it was last out of reach.
        self.wants_a_key = False
        self._has_answered = False  # It did so at the last probe that failed.
        self._strikes = 0
        self._slow_probes = 0
        self._failed_probes = 0
        self._ejections = 0

    @property
    def is_unreachable(self) -> bool:
        return self.state is State.DOWN and self._failed_probes > 0

    @property
    def is_silent(self) -> bool:
        """Whether nothing answers there at all, as when its machine is asleep."""
        return self.is_unreachable and not self._has_answered

    @property
    def is_up(self) -> bool:
        return self.state is State.UP

    def lost_its_gpu(self) -> None:
        self.has_lost_its_gpu = True

    def refused_the_key(self, reason: str) -> None:
        self.unreachable(reason, has_answered=True)
        self.wants_a_key = True

    def probe_succeeded(self) -> None:
        self._slow_probes = self._failed_probes = 0
        self.wants_a_key = False
        if self.state is not State.UP:
            self.state = State.UP
            self.reason = ""
            self._strikes = 0

    def probe_was_slow(self, *, busy: bool) -> None:
        self._slow_probes = 0 if busy else self._slow_probes + 1
        if self.state is not State.UP or self._slow_probes >= _SLOW_PROBES:
            self.unreachable("it does not answer probes")

    def loading(self) -> None:
        self.state = State.LOADING
        self.reason = "it is loading its model"
        self._failed_probes = 0

    def unreachable(self, reason: str, *, has_answered: bool = False) -> None:
        self.state = State.DOWN
        self._has_answered = has_answered
        self.wants_a_key = False
        self.reason = reason
        self.has_served = False
        self._failed_probes += 1

    def request_was_refused(self, reason: str) -> None:
        """Only probes lengthen the back-off, or one burst of requests would take it to the top."""
        if not self.is_unreachable:
            self.unreachable(reason)

    def reply_flowed(self) -> int:
        self.signs_of_life += 1
        return self.signs_of_life

    def request_succeeded(self) -> None:
        self.signs_of_life += 1
        self._strikes = self._ejections = self._slow_probes = 0
        self.has_served = True

    def request_failed(self, reason: str) -> None:
        """Call this only for a fault that is known to be the backend's own."""
        self._strikes += 1
        if self._strikes >= _STRIKES and self.state is State.UP:
            self.state = State.DOWN
            self.reason = f"{_STRIKES} requests in a row failed ({reason})"
            self._ejections += 1

    def pause_before_probe(self, poll: float) -> float:
        if self.state is not State.DOWN:
            return poll
        if self._failed_probes:
            doublings = self._failed_probes - 1
            longest = _LONGEST_PAUSE_WHEN_UNREACHABLE
        else:
            doublings = self._ejections
            longest = _LONGEST_PAUSE_WHEN_FAILING
        return max(poll, min(poll * 2.0 ** min(doublings, 16), longest))
