"""Word problems of several steps, with whole numbers as answers. A seed picks the figures."""

import itertools
import math
import random


def _shop(pick):
    pens, price, books, more, off = pick(4, 9), pick(2, 5), pick(3, 7), pick(3, 8), pick(3, 9)
    text = (
        f"A pen costs ${price}, and a notebook costs ${more} more than a pen. Mia buys {pens} pens "
        f"and {books} notebooks, has a voucher for ${off}, and pays with $200. How much change "
        "does she get?"
    )
    return text, 200 - pens * price - books * (price + more) + off


def _ages(pick):
    son, years = pick(6, 14), pick(3, 9)
    father = 3 * (son + years) - years
    text = (
        f"A father and his son are {father + son} years old together. In {years} years the father "
        "will be three times as old as the son. How old is the father now?"
    )
    return text, father


def _trains(pick):
    slow, gain, hours = 10 * pick(4, 8), 10 * pick(1, 2), pick(2, 4)
    text = (
        f"A train leaves a station at {slow} km/h. {hours} hours later, a second one follows it at "
        f"{slow + gain} km/h. How many km from the station does the second catch up?"
    )
    return text, slow * hours // gain * (slow + gain)


def _farm(pick):
    hens, goats = pick(11, 39), pick(7, 29)
    text = (
        f"A farm has hens and goats, with {hens + goats} heads and {2 * hens + 4 * goats} legs in "
        "all. Each hen lays 5 eggs a week. How many eggs are laid in 3 weeks?"
    )
    return text, hens * 15


def _marbles(pick):
    left, lost = 2 * pick(6, 20), 3 * pick(1, 4)
    text = (
        f"Tom gives a quarter of his marbles to Ann, then loses {lost}, and then gives a third of "
        f"the rest to Ben. He has {3 * left} left. How many did he start with?"
    )
    return text, (3 * left * 3 // 2 + lost) * 4 // 3


def _multiples(pick):
    top, one, other = pick(120, 400), pick(3, 4), pick(5, 7)
    text = (
        f"How many of the numbers from 1 to {top} are divisible by {one} or {other}, but not both?"
    )
    return text, sum((n % one == 0) != (n % other == 0) for n in range(1, top + 1))


def _snail(pick):
    depth, up, down = pick(25, 60), pick(5, 8), pick(2, 3)
    text = (
        f"A snail is at the bottom of a well {depth} m deep. Each day it climbs {up} m, and each "
        f"night it slips back {down} m. On which day does it get out?"
    )
    return text, math.ceil((depth - up) / (up - down)) + 1


def _marks(pick):
    count, mean, rise = pick(4, 8), pick(61, 75), pick(2, 3)
    text = (
        f"After {count} tests, Lee's mean mark is {mean}. He gets the same mark in each of the "
        f"next two tests, and his mean rises by {2 * rise}. What is that mark?"
    )
    return text, mean + rise * (count + 2)


def _wages(pick):
    rate, hours, rent = 2 * pick(7, 13), pick(43, 52), 10 * pick(11, 29)
    text = (
        f"Sam earns ${rate} an hour for the first 40 hours of a week, and half as much again for "
        f"each further hour. He works {hours} hours in each of two weeks, and pays ${rent} of rent "
        "each week. How many dollars are left?"
    )
    return text, 2 * (40 * rate + (hours - 40) * rate * 3 // 2 - rent)


def _siblings(pick):
    brothers, sisters, each = pick(2, 6), pick(2, 6), pick(3, 9)
    text = (
        f"Alice has {brothers} brothers and {sisters} sisters. One of her brothers gives {each} "
        "sweets to each of his sisters, and 2 to each of his brothers. How many does he give away?"
    )
    return text, (sisters + 1) * each + (brothers - 1) * 2


def _fence(pick):
    gap, width, longer = pick(2, 4), pick(4, 9), pick(2, 6)
    text = (
        f"A rectangular field is {gap * width} m wide, and {gap * longer} m longer than it is "
        f"wide. A post stands every {gap} m around it, with one at each corner. A post costs $7. "
        "What do the posts cost?"
    )
    return text, 7 * 2 * (2 * width + longer)


def _remainders(pick):
    number = pick(30, 139)
    text = (
        f"What is the smallest positive number that leaves {number % 4} when divided by 4, "
        f"{number % 5} when divided by 5, and {number % 7} when divided by 7?"
    )
    return text, number


_KINDS = (
    *(_shop, _ages, _trains, _farm, _marbles, _multiples),
    *(_snail, _marks, _wages, _siblings, _fence, _remainders),
)


def problems(count, seed=1):
    """A longer list begins as a shorter one does, so its recorded replies still count."""
    pick = random.Random(seed).randint
    return [kind(pick) for kind in itertools.islice(itertools.cycle(_KINDS), count)]
