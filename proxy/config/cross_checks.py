"""Checks across sections: every name that is used exists, and means one thing."""

import sys
from collections.abc import Iterator

from proxy.config import card_ids
from proxy.config.commands import NOT_ON_WINDOWS
from proxy.config.flags import CONTEXT, llama_flags, read_llama_flags
from proxy.config.keys import digest_of_written
from proxy.config.problems import Problem
from proxy.config.schema import ANONYMOUS, BackendSettings, Config
from proxy.config.values import KeyPath, did_you_mean

_COMMAND_KEYS = ("stop_command", "env", "place_on", "preload", "pinned", "idle_stop", "group")
_ELSEWHERE_KEYS = ("wake", "admin_key")
_SLEEPERS_KEYS = ("idle_stop", "group")
_ADDED_FLAGS = {"-m", "--model", "--port"}
_LEAVE_THEM_OUT = "leave out the model and the port; Turnout adds them for each file"


def check_references(config: Config) -> Iterator[Problem]:
    if not config.backends and not config.folders:
        message = "add at least one server, as in `backends: {main: {url: 127.0.0.1:8080}}`"
        message += ", or a folder of GGUF files, as in `folders: ~/models`"
        yield Problem(message, ("backends",))
    yield from _check_cards(config)
    yield from _check_folders(config)
    yield from _check_models(config)
    yield from _check_fallbacks(config)
    yield from _check_clients(config)


def _check_cards(config: Config) -> Iterator[Problem]:
    for name, backend in config.backends.items():
        yield from _unknown_cards(config, backend.gpus, ("backends", name, "gpus"))
        yield from _unknown_cards(config, backend.place_on, ("backends", name, "place_on"))
        if backend.amends_a_folder and not config.folders:
            yield Problem("`url` is missing; add it", ("backends", name, "url"))
            continue
        problems = _unfit_for_a_folder if backend.amends_a_folder else _contradictions
        for key, message in problems(backend):
            yield Problem(message, ("backends", name, key))


def _check_folders(config: Config) -> Iterator[Problem]:
    for position, folder in enumerate(config.folders):
        yield from _unknown_cards(config, folder.place_on or (), ("folders", position, "place_on"))
        if sys.platform == "win32":
            yield Problem(NOT_ON_WINDOWS, ("folders", position))
        if _ADDED_FLAGS.intersection(folder.command):
            yield Problem(_LEAVE_THEM_OUT, ("folders", position, "command"))


def _unknown_cards(config: Config, cards: tuple[str, ...], key: KeyPath) -> Iterator[Problem]:
    for position, card in enumerate(cards):
        if card in config.gpus or card_ids.canonical_pci(card) or card_ids.canonical_uuid(card):
            continue
        if card_ids.is_index(card):
            message = f"`{card}` {card_ids.INDEX_REFUSAL}"
        elif card_ids.is_mig_instance(card):
            message = f"`{card}` {card_ids.MIG_REFUSAL}"
        else:
            message = f"no card under `gpus` is named `{card}`; {did_you_mean(card, config.gpus)}"
        yield Problem(message, (*key, position))


def _unfit_for_a_folder(entry: BackendSettings) -> Iterator[tuple[str, str]]:
    if _ADDED_FLAGS.intersection(entry.args or ()):
        yield "args", _LEAVE_THEM_OUT
    if entry.args and not entry.args[0].startswith("-"):
        yield (
            "args",
            "give only flags here, as in `-ub 2048`; the folder's `command` is the program",
        )
    if entry.context and "--ctx-size" in read_llama_flags(entry.args or (), {}):
        yield "args", "give the window either as `context` or as `-c`, not as both"
    others = {"engine": entry.engine not in ("auto", "llamacpp"), "sleep": entry.sleep}
    others |= {key: bool(getattr(entry, key)) for key in ("replicas", *_ELSEWHERE_KEYS)}
    for key, is_set in others.items():
        if is_set:
            yield key, "this cannot apply to a folder's model; add a `url` or a `command`"
    if entry.cards:
        yield from _about_its_cards(entry)


def _contradictions(backend: BackendSettings) -> Iterator[tuple[str, str]]:
    if backend.args:
        yield "args", "this is for a folder's model, whose entry has no `url` and no `command`"
    for key in ("min_free_vram", "vram"):
        if getattr(backend, key) and not backend.card_count:
            yield key, "this needs `gpus` beside it (or `place_on`), to say which cards to read"
    if backend.sleep and backend.engine not in ("auto", "vllm", "sglang"):
        yield "sleep", "only vLLM and SGLang can be put to sleep; remove this"
    for key in ("command", "gpus", "sleep", "wake"):
        if backend.replicas and getattr(backend, key):
            yield key, "this describes one server, and `replicas` stands for several; remove one"
    if backend.command is None:
        if backend.sleep and backend.gpus and not backend.vram:
            yield "sleep", "add `vram`: all that it uses on a card while it is awake"
        for key in _COMMAND_KEYS:
            if getattr(backend, key) and not (key in _SLEEPERS_KEYS and backend.sleep):
                yield key, "this applies only to a server that Turnout starts; add a `command`"
        if "vram" in backend.model_fields_set and backend.vram is None:
            yield "vram", "Turnout measures only a server that it starts; give the size here"
        if "{port}" in backend.url:
            yield "url", "{port} is filled in only for a backend with a `command`"
        return
    for key in _ELSEWHERE_KEYS:
        if getattr(backend, key):
            yield key, "this is for a server on another machine, which has a `url` and no `command`"
    words = " ".join([*backend.command, *backend.env.values()])
    if ("{port}" in words) != ("{port}" in backend.url):
        yield "command", "have it listen on {port} and leave `url` out, or give a fixed `url`"
    if "{gpus}" in words and not backend.card_count:
        yield "command", "{gpus} needs `place_on` or `gpus`, to say which cards to use"
    if CONTEXT in words and not ((flags := llama_flags(backend)) and flags.has_open_window):
        yield "command", "{context} works only as `-c {context}`, for a llama-server with `-m`"
    yield from _about_its_cards(backend)


def _about_its_cards(backend: BackendSettings) -> Iterator[tuple[str, str]]:
    if backend.place_on and backend.gpus:
        yield "place_on", "give either `gpus` (it uses them all) or `place_on` (Turnout picks)"
    if backend.gpu_count > max(len(set(backend.place_on)), 1):
        yield "gpu_count", f"`place_on` must name at least {backend.gpu_count} cards"


def _check_models(config: Config) -> Iterator[Problem]:
    owners = {name: name for name in config.models}
    for name, model in config.models.items():
        for position, entry in enumerate(model.backends):
            # A folder's files come and go, so a name that may be one of them is only a warning.
            if entry.backend not in config.backends and not config.folders:
                fix = did_you_mean(entry.backend, config.backends)
                message = f"no backend is named `{entry.backend}`; {fix}"
                yield Problem(message, ("models", name, "backends", position))
        for position, alias in enumerate(model.aliases):
            if (owner := owners.setdefault(alias, name)) != name:
                message = f"`{alias}` already names the model `{owner}`; remove one of the two"
                yield Problem(message, ("models", name, "aliases", position))


def _check_fallbacks(config: Config) -> Iterator[Problem]:
    cleared: set[str] = set()

    def sample(name: str, trail: tuple[str, ...]) -> Iterator[Problem]:
        for position, other in enumerate(config.models[name].fallback):
            key = ("models", name, "fallback", position)
            if other not in config.models:
                fix = did_you_mean(other, config.models)
                yield Problem(f"no entry under `models` is named `{other}`; {fix}", key)
            elif other in trail:
                loop = " -> ".join((*trail[trail.index(other) :], other))
                yield Problem(f"fallbacks go round in a loop ({loop}); remove one", key)
            elif other not in cleared:
                yield from sample(other, (*trail, other))
        cleared.add(name)

    for name in config.models:
        if name not in cleared:
            yield from sample(name, (name,))


def _check_clients(config: Config) -> Iterator[Problem]:
    holders: dict[str, str] = {}

    def claim(key: str, holder: str, path: KeyPath) -> Iterator[Problem]:
        if (first := holders.setdefault(digest_of_written(key), holder)) != holder:
            yield Problem(f"{first} has the same key; give each its own", path)

    for name, key in (("admin", config.admin_key), ("viewer", config.viewer_key)):
        yield from claim(key, f"the {name}", (f"{name}_key",)) if key else ()
    for name, client in config.clients.items():
        if client.api_key is None and name != ANONYMOUS:
            message = f"add an `api_key`; only the client named `{ANONYMOUS}` goes without"
            yield Problem(message, ("clients", name))
        for key in client.api_key or ():
            yield from claim(key, f"the client `{name}`", ("clients", name, "api_key"))
