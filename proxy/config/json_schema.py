"""routes.yaml as a JSON Schema, for editors. It allows the short forms that the loader does."""

import ast
import inspect
from itertools import pairwise
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from proxy.config.schema import Config
from proxy.config.section import Section
from proxy.core.jsonio import Json

_SWITCH_OR_VARIABLE = {"type": "string", "pattern": r"^(yes|no|on|off)$|\$\{"}


def descriptions_of(section: type[Section]) -> dict[str, str]:
    """Gives the docstring of each key. Pydantic could, but would read the source at every start."""
    found = {}
    for base in (each for each in reversed(section.__mro__) if issubclass(each, Section)):
        (definition,) = ast.parse(inspect.getsource(base)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = " ".join(text.split())
    return found


class _AsPeopleWriteIt(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return {"type": ["string", "number"]}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [{"type": "boolean"}, _SWITCH_OR_VARIABLE]}

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), {"type": "string", "pattern": r"\$\{"}]}

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        items = super().tuple_schema(schema)
        return {"anyOf": [items, items["items"]]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Any key may be left empty. Defaults are in the manual, in the form that people write."""
        return self.get_flattened_anyof([self.generate_inner(schema["schema"]), {"type": "null"}])

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        section = schema["cls"]
        result = super().model_schema(schema)
        result["type"] = ["object", "null"]
        assert issubclass(section, Section)
        for key, text in descriptions_of(section).items():
            result["properties"][key]["description"] = text
        if section is Config:
            return result | {"title": "routes.yaml", "patternProperties": {"^x-": {}}}
        if "expand_short_form" in vars(section) or section.short_key:
            result["type"] += ["string", "number", "array"]
        return result


def json_schema() -> Json:
    schema = Config.model_json_schema(schema_generator=_AsPeopleWriteIt)
    return {"$schema": _AsPeopleWriteIt.schema_dialect, **schema}
