"""Comparing ways that were each tried on the same cases."""

import statistics


def gain(theirs, ours):
    """How many more they got right, and the standard error of that."""
    gains = [b.is_right - a.is_right for a, b in zip(ours, theirs, strict=True)]
    return sum(gains), statistics.stdev(gains) * len(gains) ** 0.5


def print_table(titles, rows):
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for cells in rows:
        print(f"| {' | '.join(map(str, cells))} |")
    print()
