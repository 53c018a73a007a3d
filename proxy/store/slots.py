"""The one way in which a request takes a share of something limited, and gives it back."""


class Slots:
    """Of a backend, of its shared pool of tokens, or of a client.

    The limit is an argument, since a reload can change it while some are taken.
    """

    def __init__(self) -> None:
        self.taken = 0

    def has_room(self, limit: int | None, amount: int = 1) -> bool:
        return limit is None or self.taken + amount <= limit

    def take(self, amount: int = 1) -> None:
        self.taken += amount

    def give_back(self, amount: int = 1) -> None:
        self.taken -= amount
