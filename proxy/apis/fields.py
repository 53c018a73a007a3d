"""Reading a request's nested objects, so that every complaint names its field."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from proxy.apis.api import check_types
from proxy.core.errors import ApiError, bad_request
from proxy.core.jsonio import Json

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Fields:
    values: Json
    where: str = ""

    def complaint(self, name: str, problem: str) -> ApiError:
        return bad_request(f"`{self.where}{name}` {problem}", self.where + name)

    def refuse(self, unsupported: Mapping[str, str]) -> None:
        """Raises ApiError for any of these fields. Each name comes with what to do instead."""
        for name, fix in unsupported.items():
            if self.values.get(name):
                raise self.complaint(name, f"is not supported; {fix}")

    def optional(self, name: str, kind: type[T]) -> T | None:
        check_types(self.values, {name: kind}, self.where)
        return self.values.get(name)

    def required(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        if value is None:
            raise self.complaint(name, "is required")
        return value

    def one_of(self, name: str, *choices: str) -> str:
        value = self.required(name, str)
        if value not in choices:
            raise self.complaint(name, f"must be one of: {', '.join(choices)}")
        return value

    def section(self, name: str) -> "Fields":
        """A section that is absent reads as an empty one."""
        return Fields(self.optional(name, dict) or {}, f"{self.where}{name}.")

    def each(self, name: str) -> Iterator["Fields"]:
        for position, item in enumerate(self.optional(name, list) or ()):
            if not isinstance(item, dict):
                raise self.complaint(f"{name}[{position}]", "must be an object")
            yield Fields(item, f"{self.where}{name}[{position}].")

    def parts(self, name: str) -> Iterator["Fields"]:
        """Reads a field of content, in which a string stands for one part of text."""
        content = self.values.get(name)
        if isinstance(content, str):
            return iter([Fields({"type": "text", "text": content})])
        if not isinstance(content, list | None):
            raise self.complaint(name, "must be a string or an array")
        return self.each(name)


def given(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
