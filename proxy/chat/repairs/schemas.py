"""The schemas of tools and of JSON formats, where an engine cannot make a grammar of them."""

import re

from proxy.chat.schema_walk import LISTS, MAPS, SchemaMend, referenced, walk
from proxy.core.jsonio import Json, as_object, objects_in

_TYPES = {
    **{
        name: name for name in ("string", "number", "integer", "boolean", "array", "object", "null")
    },
    "str": "string",
    "float": "number",
    "double": "number",
    "int": "integer",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_SHAPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(MAPS, (dict,)),
    **dict.fromkeys((*LISTS, "required", "enum"), (list,)),
    **dict.fromkeys(_COUNTS, (int,)),
    **dict.fromkeys(_LIMITS, (int, float)),
    **dict.fromkeys(("pattern", "format", "description"), (str,)),
}
# llama.cpp's grammars repeat a rule at most 2,000 times, and its numbers have 64 bits.
_LARGEST = dict.fromkeys(_COUNTS, 1000) | dict.fromkeys(_LIMITS, 1 << 62)
_CLASSES = {"d": "0-9", "w": "A-Za-z0-9_", "s": " "}
# A class that is never closed matches to the end, or each `[` in it would be tried in turn.
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.?|[^\]\\])*+(?:\]|\Z)|\\.", re.DOTALL)
_UNKNOWN_ESCAPE = re.compile(r"\\(?![nrtxu])[A-Za-z0-9]")
_BEYOND_A_GRAMMAR = re.compile(r"\(\?(?!:)|[*+?}]\?|\{\d*,?\d{4}|.\^|\$.")


def _at(holder: object, path: tuple[str, ...], mend: SchemaMend) -> object:
    if not path:
        return walk(holder, as_object(holder), mend)
    if not isinstance(holder, dict) or path[0] not in holder:
        return holder
    return {**holder, path[0]: _at(holder[path[0]], path[1:], mend)}


def _in_every_schema(body: Json, mend: SchemaMend) -> Json:
    for path in (("response_format", "json_schema", "schema"), ("response_format", "schema")):
        body = as_object(_at(body, path, mend))
    if tools := objects_in(body.get("tools")):
        return {**body, "tools": [_at(tool, ("function", "parameters"), mend) for tool in tools]}
    return body


def _moved_to_description(schema: Json, key: str) -> None:
    """The model can still read a rule that the grammar no longer holds it to."""
    schema["description"] = f"{schema.get('description') or ''} ({key}: {schema.pop(key)})".lstrip()


def _spelt_out(found: re.Match[str]) -> str:
    text = found[0]
    if text.startswith("["):
        return re.sub(r"\\(.)", lambda escape: _CLASSES.get(escape[1], escape[0]), text)
    return f"[{_CLASSES[text[1]]}]" if text[1] in _CLASSES else text


def _fits_a_grammar(pattern: str) -> bool:
    outline = _CLASS_OR_ESCAPE.sub("x", pattern)
    is_anchored = outline[:1] + outline[-1:] == "^$"
    return is_anchored and not (
        _UNKNOWN_ESCAPE.search(pattern) or _BEYOND_A_GRAMMAR.search(outline)
    )


def schema_patterns(body: Json) -> Json:
    def mend(schema: Json, root: Json) -> Json:
        if isinstance(pattern := schema.get("pattern"), str):
            plain = _CLASS_OR_ESCAPE.sub(_spelt_out, pattern)
            if _fits_a_grammar(plain):
                schema["pattern"] = plain
            else:
                _moved_to_description(schema, "pattern")
        return schema

    return _in_every_schema(body, mend)


def schema_bounds(body: Json) -> Json:
    def mend(schema: Json, root: Json) -> Json:
        for key, largest in _LARGEST.items():
            if isinstance(schema.get(key), int | float) and abs(schema[key]) > largest:
                _moved_to_description(schema, key)
        return schema

    return _in_every_schema(body, mend)


def _well_shaped(schema: Json, root: Json) -> Json:
    for key, kinds in _SHAPES.items():
        is_empty_choice = key != "required" and schema.get(key) == []
        if key in schema and (type(schema[key]) not in kinds or is_empty_choice):
            del schema[key]
    if "$ref" in schema and not isinstance(referenced(schema["$ref"], root), dict):
        del schema["$ref"]
    if "type" in schema:
        written = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        types = [_TYPES.get(str(each).lower()) for each in written]
        schema["type"] = types if isinstance(schema["type"], list) else types[0]
        if None in types or not types:
            del schema["type"]
    if isinstance(schema.get("items"), list):  # Older drafts wrote a tuple in this way.
        schema["prefixItems"] = schema.pop("items")
    if "items" in schema:
        schema["items"] = _as_schema(schema["items"])
    for key in schema.keys() & MAPS:
        schema[key] = {name: _as_schema(each) for name, each in schema[key].items()}
    for key in schema.keys() & LISTS:
        schema[key] = list(map(_as_schema, schema[key]))
    return schema


def _as_schema(value: object) -> Json:
    """`true` means anything, and people write a type's name alone."""
    return {"type": value} if isinstance(value, str) else as_object(value)


def schema_shapes(body: Json) -> Json:
    def complete(function: Json) -> Json:
        parameters = as_object(function.get("parameters")) or {"type": "object"}
        if parameters.get("type") == "object" and not parameters.get("properties"):
            parameters = {**parameters, "properties": {}}
        about = function.get("description") or ""
        return {**function, "description": about, "parameters": parameters}

    if tools := objects_in(body.get("tools")):
        functions = filter(None, (as_object(tool.get("function")) for tool in tools))
        body = {**body, "tools": [{"type": "function", "function": complete(f)} for f in functions]}
    return _in_every_schema(body, _well_shaped)


def schema_type_lists(body: Json) -> Json:
    def mend(schema: Json, root: Json) -> Json:
        if isinstance(types := schema.get("type"), list):
            _moved_to_description(schema, "type")
            schema["type"] = next((each for each in types if each != "null"), "null")
        return schema

    return _in_every_schema(body, mend)
