"""One model's line in the list of what is served."""

from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model, Target
from proxy.fleet.health import State

_BEST_FIRST = ("loaded", "loading", "asleep", "stopped", "down", "disabled", "missing")
_WORDS = {State.LOADING: "loading", State.ASLEEP: "asleep", State.DOWN: "down"}


def _state(target: Target) -> str:
    if not target.backend.enabled:
        return "disabled"
    if target.engine.is_turnout and target.backend.state is State.UP and target.obstacle:
        return "down"
    return "loaded" if target.is_loaded else _WORDS.get(target.backend.state, "stopped")


def model_as_json(model: Model) -> Json:
    return {
        "name": model.name,
        "aliases": model.settings.aliases,
        "backends": [target.backend.name for target in model.targets],
        "cap": model.cap,
        "size_bytes": model.size or None,
        "state": min(map(_state, model.targets), key=_BEST_FIRST.index, default="missing"),
        "capabilities": model.capabilities,
    }
