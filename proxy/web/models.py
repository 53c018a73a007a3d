"""Finding the model that a client names, and the list of those that it may use."""

import time

from proxy.config.schema import ClientSettings
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Catalog, Model
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State

STARTED = int(time.time())
_STARTED_AT = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(STARTED))
_MOST_NAMES_SHOWN = 50


def visible_names(catalog: Catalog, client: ClientSettings) -> dict[str, Model]:
    return {name: model for name, model in catalog.names.items() if model.is_open_to(client)}


def find_model(fleet: Fleet, name: str | None, client: ClientSettings) -> Model:
    """An error names only the models that this client may use."""
    catalog = fleet.catalog
    if model := catalog.find(name) if name else None:
        return model
    names = visible_names(catalog, client)
    known = ", ".join(list(names)[:_MOST_NAMES_SHOWN]) or "none"
    if not name:
        if len(models := set(names.values())) == 1:
            return models.pop()
        raise bad_request(f"`model` is required; the models are: {known}", "model")
    shown = fleet.secrets.hide(name[:10_000])[:200]
    message = f"the model `{shown}` does not exist; the models are: {known}"
    silent = [
        backend.name
        for backend in fleet.backends.values()
        if backend.state is not State.UP
        and not backend.facts.models
        and not backend.settings.command
    ]
    if silent:
        message += f". These backends have not listed theirs yet: {', '.join(silent)}"
    if sleeper := next((name for name in silent if fleet.backends[name].is_away), None):
        message += f". `turnout load {sleeper}` wakes that machine, after which they stay listed"
    raise ApiError(404, "model_not_found", message, param="model")


def not_allowed(model: Model) -> ApiError:
    return ApiError(403, "model_not_allowed", f"this key may not use model {model.name}")


def allowed_model(fleet: Fleet, name: str | None, client: ClientSettings) -> Model:
    if not (model := find_model(fleet, name, client)).is_open_to(client):
        raise not_allowed(model)
    return model


def model_entry(name: str, model: Model, *, for_anthropic: bool) -> Json:
    """Hermes reads the first window key that it meets, and distrusts `owned_by: llamacpp`."""
    entry: Json = {"id": name, "object": "model", "created": STARTED, "owned_by": "turnout"}
    # Anthropic's clients read these fields.
    entry |= {
        "type": "model",
        "display_name": name,
        "created_at": _STARTED_AT,
        "lifecycle": "active",
    }
    if cap := model.cap:
        entry |= {"context_length": cap, "max_model_len": cap, "max_input_tokens": cap}
    # Anthropic's clients have a field of that name, and of another type.
    return entry if for_anthropic else entry | {"capabilities": model.capabilities}


def model_page(models: dict[str, Model], *, for_anthropic: bool) -> Json:
    entries = [model_entry(n, model, for_anthropic=for_anthropic) for n, model in models.items()]
    ends = {"first_id": next(iter(models), None), "last_id": next(reversed(models), None)}
    return {"object": "list", "data": entries, "has_more": False, **ends}
