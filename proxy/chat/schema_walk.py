"""Finding the schemas within a JSON Schema."""

from collections.abc import Callable
from functools import reduce

from proxy.core.jsonio import Json, as_object

# These keywords hold schemas. Under any other, and as a property's name, `pattern` is only data.
MAPS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
SINGLES = (
    "items",
    "additionalProperties",
    "contains",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)

SchemaMend = Callable[[Json, Json], Json]  # given one schema, and the root that it is part of


def walk(schema: object, root: Json, mend: SchemaMend) -> object:
    """Gives a copy in which each schema was mended, the outer ones first."""
    if not isinstance(schema, dict):
        return schema
    schema = mend(dict(schema), root)
    for key, value in schema.items():
        if key in MAPS and isinstance(value, dict):
            schema[key] = {name: walk(each, root, mend) for name, each in value.items()}
        elif key in LISTS + SINGLES and isinstance(value, list):
            schema[key] = [walk(each, root, mend) for each in value]
        elif key in SINGLES:
            schema[key] = walk(value, root, mend)
    return schema


def referenced(reference: object, root: object) -> object:
    """What a `$ref` within the same schema points to, or None."""

    def inside(outer: object, key: str) -> object:
        if isinstance(outer, list):
            is_within = key.isdecimal() and int(key[:9]) < len(outer)
            return outer[int(key[:9])] if is_within else None
        return as_object(outer).get(key.replace("~1", "/").replace("~0", "~"))

    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    return reduce(inside, reference.split("/")[1:], root)
