"""llama-swap says what may run together. Turnout's `group` says what may not."""

import re
from collections.abc import Iterator
from itertools import product

from proxy.core.jsonio import Json, as_object

_MOST_WORDS = 100_000
_Pairs = set[frozenset[str]]


def from_groups(groups: Json, models: list[str]) -> tuple[dict[str, str], list[str]]:
    """Each model's group, and what is lost."""
    rules = {name: as_object(each) for name, each in groups.items()}
    members = {name: list(map(str, each.get("members") or ())) for name, each in rules.items()}
    if ungrouped := [m for m in models if not any(m in each for each in members.values())]:
        name = "default" if "default" not in rules else "ungrouped"
        rules[name] = {}
        members[name] = ungrouped
    swapping = [name for name, each in rules.items() if each.get("swap", True)]
    exclusive = [name for name, each in rules.items() if each.get("exclusive", True)]
    movable = [name for name, each in rules.items() if not each.get("persistent")]
    # Those that unload each other, and run one model each, come to one group.
    rivals = [name for name in swapping if name in exclusive and name in movable]
    found = {
        model: rivals[0] if name in rivals else name for name in swapping for model in members[name]
    }
    lost = [
        f"groups.{name}: it no longer unloads {', '.join(others)} when one of its models starts. "
        "Give their backends `place_on`, and Turnout makes room as the memory requires"
        for name in exclusive
        if (others := [n for n in movable if n != name and not (n in rivals and name in rivals)])
    ]
    return found, lost


def from_matrix(matrix: Json, models: list[str]) -> tuple[dict[str, str], list[str]]:
    """Raises ValueError if a set cannot be read."""
    names = {short: str(model) for short, model in as_object(matrix.get("vars")).items()}
    sets = as_object(matrix.get("sets"))
    together = set[frozenset[str]]()
    for name in sets:
        _read_choice(iter([*_words(sets, name, 0), ")"]), names, together)
    groups: list[list[str]] = []
    for model in models:
        apart = (g for g in groups if all(frozenset((model, m)) not in together for m in g))
        if (group := next(apart, None)) is None:
            groups.append(group := [])
        group.append(model)
    found = {model: f"set-{n}" for n, group in enumerate(groups, 1) for model in group}
    lost = (
        "matrix: models that never run together were put into groups, but one from each group may "
        "now run at once. Give the backends `place_on`, and Turnout goes by the free memory"
    )
    return found, [lost] * (len(groups) > 1)


def _words(sets: Json, name: str, depth: int) -> list[str]:
    if name not in sets or depth > len(sets):
        raise ValueError(f"the set `{name}` is missing, or refers to itself")
    words = []
    for word in re.findall(r"[()&|]|[^\s()&|]+", str(sets[name])):
        words += ["(", *_words(sets, word[1:], depth + 1), ")"] if word[0] == "+" else [word]
        if len(words) > _MOST_WORDS:
            raise ValueError(f"the set `{name}` is too long")
    return words


def _read_choice(words: Iterator[str], names: dict[str, str], together: _Pairs) -> set[str]:
    """Reads up to the closing bracket. Returns its models, and notes which may run together."""
    every = set[str]()
    joined = set[str]()
    for word in words:
        if word == ")":
            return every
        if word == "|":
            joined = set()
        elif word != "&":
            more = _read_choice(words, names, together) if word == "(" else {names.get(word, word)}
            together.update(map(frozenset, product(joined, more)))
            every = every | more
            joined = joined | more
    raise ValueError("a bracket in its sets is not closed")
