"""The one way in which a request takes a share of something limited, and gives it back."""


class Slots:
    """Counts what is taken of a backend's slots, of its pool of tokens, or of a client's limit.

    The limit is an argument, since a reload can change it while some are taken.
    """

    def __init__(self) -> None:
        self.taken = 0
        self.elsewhere = 0  # Other replicas have this many, or are next in line for them.

    @property
    def in_use(self) -> int:
        return self.taken + self.elsewhere

    def has_room(self, limit: int | None, amount: int = 1) -> bool:
        return limit is None or self.taken + self.elsewhere + amount <= limit

    def take(self, amount: int = 1) -> None:
        self.taken += amount

    def give_back(self, amount: int = 1) -> None:
        self.taken -= amount
