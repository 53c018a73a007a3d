"""One model's line in the list of what is served."""

from proxy.config.capabilities import Capability
from proxy.config.schema import Config
from proxy.core.jsonio import Json
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State

_BEST_FIRST = ("loaded", "loading", "asleep", "stopped", "down", "disabled", "missing")
_WORDS = {State.LOADING: "loading", State.ASLEEP: "asleep", State.DOWN: "down"}


def cards_taken_from(backend: Backend, config: Config) -> list[str]:
    """Gives its cards that are disabled, if it cannot serve without them."""
    settings = backend.settings
    taken = [name for name in settings.cards if not config.card(name).enabled]
    return taken if len(settings.cards) - len(taken) < settings.card_count else []


def _state(target: Target, config: Config) -> str:
    if not target.backend.enabled or cards_taken_from(target.backend, config):
        return "disabled"
    if target.engine.is_turnout and target.backend.state is State.UP and target.obstacle:
        return "down"
    return "loaded" if target.is_loaded else _WORDS.get(target.backend.state, "stopped")


def model_as_json(model: Model, config: Config) -> Json:
    states = (_state(target, config) for target in model.targets)
    return {
        "name": model.name,
        "aliases": model.settings.aliases,
        "backends": [target.backend.name for target in model.targets],
        "cap": model.cap,
        "size_bytes": model.size or None,
        "state": min(states, key=_BEST_FIRST.index, default="missing"),
        "can_chat": not all(model.lacks(each, Capability.COMPLETION) for each in model.targets),
        "capabilities": model.capabilities,
    }
