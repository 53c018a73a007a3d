"""Least squares in a handful of unknowns, none of which may be negative."""

from collections.abc import Sequence
from operator import mul


class Equations:
    """Holds any number of linear equations as their normal equations, whose size is fixed."""

    def __init__(self, unknowns: int) -> None:
        self._rows = [[0.0] * (unknowns + 1) for _ in range(unknowns)]

    def add(self, terms: Sequence[float], total: float, error: float) -> None:
        """The terms times the unknowns come to `total`, give or take `error`."""
        whole = (*terms, total)
        for row, term in zip(self._rows, terms, strict=True):
            if weight := term / error**2:
                row[:] = [cell + weight * each for cell, each in zip(row, whole, strict=True)]

    def times(self, weight: float) -> "Equations":
        weighted = Equations(0)
        weighted._rows = [[cell * weight for cell in row] for row in self._rows]
        return weighted

    def best_multiple(self, guess: Sequence[float]) -> float:
        """By what to multiply all of a guess, for it to fit best."""
        fitted = sum(map(mul, guess, (sum(map(mul, row, guess)) for row in self._rows)))
        return sum(map(mul, guess, (row[-1] for row in self._rows))) / fitted

    def solve(self) -> list[float]:
        """An unknown that comes out negative is held at 0, and the rest are solved again."""
        free = list(range(len(self._rows)))
        while True:
            rows = [[*(self._rows[r][c] for c in free), self._rows[r][-1]] for r in free]
            found = dict(zip(free, _eliminate(rows), strict=True))
            negative = [n for n in free if found[n] < 0]
            if not negative:
                return [found.get(n, 0.0) for n in range(len(self._rows))]
            free.remove(min(negative, key=lambda n: found[n] * self._rows[n][n] ** 0.5))


def _eliminate(rows: list[list[float]]) -> list[float]:
    for position, pivot in enumerate(rows):
        for row in rows:
            if row is not pivot and (factor := row[position] / pivot[position]):
                row[:] = [cell - factor * each for cell, each in zip(row, pivot, strict=True)]
    return [row[-1] / row[position] for position, row in enumerate(rows)]
