"""Checks across sections: every name that is used exists, and means one thing."""

from collections.abc import Iterator

from proxy.config import card_ids
from proxy.config.problems import Problem
from proxy.config.schema import ANONYMOUS, Config
from proxy.config.values import did_you_mean


def check_references(config: Config) -> Iterator[Problem]:
    if not config.backends:
        message = "add at least one server, as in `backends: {main: {url: 127.0.0.1:8080}}`"
        yield Problem(message, ("backends",))
    yield from _check_cards(config)
    yield from _check_models(config)
    yield from _check_fallbacks(config)
    yield from _check_clients(config)


def _check_cards(config: Config) -> Iterator[Problem]:
    for name, backend in config.backends.items():
        for position, card in enumerate(backend.gpus):
            if card in config.gpus or card_ids.canonical_pci(card) or card_ids.canonical_uuid(card):
                continue
            if card_ids.is_index(card):
                message = f"`{card}` {card_ids.INDEX_REFUSAL}"
            else:
                message = f"no card under `gpus` is named `{card}`; "
                message += did_you_mean(card, config.gpus)
            yield Problem(message, ("backends", name, "gpus", position))
        if backend.min_free_vram and not backend.gpus:
            message = "this needs `gpus` beside it, to say which cards to read"
            yield Problem(message, ("backends", name, "min_free_vram"))


def _check_models(config: Config) -> Iterator[Problem]:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for position, entry in enumerate(model.backends):
            if entry.backend not in config.backends:
                fix = did_you_mean(entry.backend, config.backends)
                message = f"no backend is named `{entry.backend}`; {fix}"
                yield Problem(message, ("models", name, "backends", position))
        for position, alias in enumerate(model.aliases):
            if (owner := owners.setdefault(alias, name)) != name:
                message = f"`{alias}` already names the model `{owner}`; remove one of the two"
                yield Problem(message, ("models", name, "aliases", position))


def _check_fallbacks(config: Config) -> Iterator[Problem]:
    cleared: set[str] = set()

    def visit(name: str, trail: tuple[str, ...]) -> Iterator[Problem]:
        for position, other in enumerate(config.models[name].fallback):
            key = ("models", name, "fallback", position)
            if other not in config.models:
                fix = did_you_mean(other, config.models)
                yield Problem(f"no entry under `models` is named `{other}`; {fix}", key)
            elif other in trail:
                loop = " -> ".join((*trail[trail.index(other) :], other))
                yield Problem(f"fallbacks go round in a loop ({loop}); remove one", key)
            elif other not in cleared:
                yield from visit(other, (*trail, other))
        cleared.add(name)

    for name in config.models:
        if name not in cleared:
            yield from visit(name, (name,))


def _check_clients(config: Config) -> Iterator[Problem]:
    holders: dict[str, str] = {}
    for name, client in config.clients.items():
        if client.api_key is None:
            if name != ANONYMOUS:
                message = f"add an `api_key`; only the client named `{ANONYMOUS}` goes without"
                yield Problem(message, ("clients", name))
        elif (holder := holders.setdefault(client.api_key, name)) != name:
            message = f"the client `{holder}` has the same key; give each client its own"
            yield Problem(message, ("clients", name, "api_key"))
