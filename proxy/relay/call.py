"""A client's request, as its API's reader understood it."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.config.schema import ModelSettings, ReasoningSettings, merged
from proxy.config.values import LIMIT_FIELDS
from proxy.jsonio import Json
from proxy.routing.affinity import Conversation


@dataclass(slots=True)
class Call:
    path: str  # upstream
    model: str  # as the client spelt it
    body: Json
    client: str
    priority: int
    reasoning: ReasoningSettings  # what the header and the client's entry set
    conversation: Conversation | None = None
    content_type: str = "application/json"
    encode_form: Callable[[Json], bytes] | None = None  # for a body that is not JSON

    @property
    def streamed(self) -> bool:
        return self.body.get("stream") in (True, "true", "True")


def _without_nulls(body: Json, overrides: Json) -> Json:
    """Remove what `overrides` sets to null, at any depth."""
    kept = {}
    for key, value in body.items():
        override = overrides.get(key, {})
        if isinstance(override, dict) and override and isinstance(value, dict):
            kept[key] = _without_nulls(value, override)
        elif override is not None:
            kept[key] = value
    return kept


def _without_limits(body: Json) -> Json:
    return {key: value for key, value in body.items() if key not in LIMIT_FIELDS}


def with_model_parameters(body: Json, settings: ModelSettings) -> Json:
    """Apply `defaults` and `overrides`. The spellings of the output limit are one parameter."""
    if defaults := settings.defaults:
        if any(body.get(name) is not None for name in LIMIT_FIELDS):
            defaults = _without_limits(defaults)
        given = {k: v for k, v in body.items() if v is not None or k not in defaults}
        body = merged(defaults, given)
    if overrides := settings.overrides:
        if any(name in overrides for name in LIMIT_FIELDS):
            body = _without_limits(body)
        body = _without_nulls(merged(body, overrides), overrides)
    return body
