"""Valid JSON, spoilt at random places. Seeded; `make fuzz` runs more rounds, from a new seed."""

import copy
import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
SEED = os.environ.get("FUZZ_SEED", "0")
ODD_VALUES = [
    *(None, True, False, 0, -1, 1.5, 10**30, -(10**400), 1e308, float("nan"), float("inf")),
    *("", " ", "x", "\ud83d", "\x00\r\n", "<think>", "</think>", "assistant", "function", "text"),
    *([], {}, [None], [[]], [{}], ["x"], [1], {"type": None}, {"type": []}, {"": ""}),
]


def chance_for(name):
    return random.Random(f"{SEED} {name}")


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def mutated(original, chance):
    value = copy.deepcopy(original)
    for _ in range(chance.choice((1, 1, 2, 4))):
        if places := list(_places(value)):
            (holder, key), (other, other_key) = chance.choice(places), chance.choice(places)
            if (roll := chance.random()) < 0.15:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(
                    other[other_key] if roll < 0.3 else chance.choice(ODD_VALUES)
                )
    return value
