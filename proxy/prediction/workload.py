"""The requests that one backend is running, as far as they delay the next."""

from proxy.prediction.profile import Profile, Visit


class Workload:
    def __init__(self) -> None:
        self.profiles: dict[tuple[str, str], Profile] = {}  # by server and upstream name
        self.visits: set[Visit] = set()
        self.last_picked = 0
        self.backlog = 0.0  # prompt tokens that it had yet to read, at `as_of`
        self.as_of = 0.0
        self._given = 0.0  # prompt tokens, over its life
        self._occupancy = 0.0  # requests times seconds, likewise

    def advance(self, now: float, per_prompt_token: float) -> None:
        seconds, self.as_of = now - self.as_of, now
        self._occupancy += len(self.visits) * seconds
        self.backlog = max(self.backlog - seconds / per_prompt_token, 0)
        self.changed()

    def begin(self, visit: Visit) -> None:
        self.visits.add(visit)
        self._given += visit.work.uncached
        self.backlog += visit.work.uncached
        visit.totals_before = (self._given, self._occupancy)

    def end(self, visit: Visit) -> tuple[float, float]:
        """The prompt tokens that came after it, and how many requests ran beside it on average."""
        self.visits.remove(visit)
        (given, occupancy), seconds = visit.totals_before, self.as_of - visit.began
        self.backlog = min(self.backlog, self._given - given) if self.visits else 0
        others = (self._occupancy - occupancy) / seconds - 1 if seconds else 0
        return self._given - given, max(others, 0)

    def changed(self) -> None:
        for profile in self.profiles.values():
            profile.outlook = None
