"""What every part of routes.yaml has in common: short forms, and being laid over another."""

from typing import Any, ClassVar, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, model_validator

from proxy.config.values import missing_space
from proxy.core.jsonio import Json


def merged(base: Json, over: Json) -> Json:
    """`over` laid on `base`, key by key at every depth."""
    result = dict(base)
    for key, value in over.items():
        both_maps = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_maps else value
    return result


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    # The key that a single value stands for, as in `context: 128K`.
    short_key: ClassVar[str | None] = None

    @classmethod
    def expand_short_form(cls, value: Any) -> Any:
        return {cls.short_key: value} if cls.short_key else value

    @model_validator(mode="before")
    @classmethod
    def _as_mapping(cls, value: Any) -> Any:
        if value is None:
            return {}
        if isinstance(value, dict):
            empty = {key for key, item in value.items() if item is None}
            unset = {key for key in empty if key in cls.model_fields or key.startswith("x-")}
            return {key: item for key, item in value.items() if key not in unset}
        # Alone on its line, `api_key:k` is text to YAML. In a URL, the same shape is a host.
        key, colon, _ = value.partition(":") if isinstance(value, str) else ("", "", "")
        if colon and key in cls.model_fields and cls.short_key != "url":
            raise ValueError(missing_space(key))
        return value if isinstance(value, cls) else cls.expand_short_form(value)

    def over(self, base: Self) -> Self:
        """The keys that this section sets, with the rest taken from `base`."""
        if not self.model_fields_set:
            return base
        changes: dict[str, Any] = {}
        for key in self.model_fields_set:
            mine = getattr(self, key)
            theirs = getattr(base, key)
            if isinstance(mine, Section):
                mine = mine.over(theirs)
            changes[key] = merged(theirs, mine) if isinstance(mine, dict) else mine
        return base.model_copy(update=changes)


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def kind_within(kind: Any, step: str | int) -> Any:
    """The type of one key or item of a section, a map or a list. None for an unknown key."""
    if is_section(kind):
        field = kind.model_fields.get(step)
        kind = field and field.annotation
    else:
        kind = get_args(kind)[1 if get_origin(kind) is dict else 0]
    return get_args(kind)[0] if type(None) in get_args(kind) else kind
