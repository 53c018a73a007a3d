"""Finding the model that a client names, and the list of those that it may use."""

import time

from proxy.api.keys import may_use
from proxy.config.schema import ClientSettings
from proxy.errors import ApiError, bad_request
from proxy.fleet.catalog import Catalog, Route
from proxy.fleet.fleet import Fleet
from proxy.fleet.health import State
from proxy.jsonio import Json

_STARTED = int(time.time())
_MOST_NAMES_SHOWN = 50


def visible_names(catalog: Catalog, client: ClientSettings) -> dict[str, Route]:
    return {name: route for name, route in catalog.names.items() if may_use(client, route)}


def find_route(fleet: Fleet, name: str | None, client: ClientSettings) -> Route:
    """An error names only the models that this client may use."""
    catalog = fleet.catalog
    if route := catalog.find(name) if name else None:
        return route
    names = visible_names(catalog, client)
    known = ", ".join(list(names)[:_MOST_NAMES_SHOWN]) or "none"
    if not name:
        if len(routes := set(names.values())) == 1:
            return routes.pop()
        raise bad_request(f"`model` is required; the models are: {known}", "model")
    message = f"the model `{name[:200]}` does not exist; the models are: {known}"
    silent = [
        backend.name
        for backend in fleet.backends.values()
        if backend.state is not State.UP
        and not backend.facts.models
        and not backend.settings.command
    ]
    if silent:
        message += f". These backends have not listed theirs yet: {', '.join(silent)}"
    raise ApiError(404, "model_not_found", message, param="model")


def model_entry(name: str, route: Route) -> Json:
    """Hermes reads the first window key that it meets, and distrusts `owned_by: llamacpp`."""
    entry: Json = {"id": name, "object": "model", "created": _STARTED, "owned_by": "turnout"}
    entry |= {"type": "model", "display_name": name}  # as Anthropic's clients read it
    if cap := route.cap:
        entry |= {"context_length": cap, "max_model_len": cap}
    return entry
