"""Arguments against their schema: what is put right, what is a fault, and what gets no check."""

import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from proxy.chat.calls.retyping import Retyper
from proxy.chat.calls.validation import ArgumentChecker

STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))
BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
STRINGS = {"type": "array", "items": STRING}
ROOM = {"type": "object", "properties": {"room": INTEGER}}


def holding(schema, **more):
    return {"type": "object", "properties": {"x": schema}, **more}


def problems(parameters, arguments):
    found = ArgumentChecker({"t": parameters}).problems("t", arguments, len(json.dumps(arguments)))
    return found and [each.text for each in found]


def mended(parameters, arguments):
    return Retyper().retyped(arguments, ArgumentChecker({"t": parameters}).schema_of("t"))


@pytest.mark.parametrize(
    ("schema", "written", "meant"),
    [
        (STRINGS, '["wash"]', ["wash"]),
        (STRINGS, "['wash', 'dry']", ["wash", "dry"]),
        (STRINGS, "wash", ["wash"]),
        (STRINGS, [7, "7"], ["7", "7"]),
        (ROOM, '{"room": 1}', {"room": 1}),
        (ROOM, '{"room": "1"}', {"room": 1}),
        ({"type": "array", "items": ROOM}, {"room": "1"}, [{"room": 1}]),
        ({"type": "array", "prefixItems": [INTEGER, STRING]}, ["1", 2], [1, "2"]),
        ({"type": "object", "additionalProperties": NUMBER}, {"a": "1.5"}, {"a": 1.5}),
        (INTEGER, "20", 20),
        (INTEGER, " 20.0", 20),
        (INTEGER, ["20"], 20),
        (INTEGER, "9" * 30, 10**30 - 1),
        (NUMBER, "-2.5e1", -25),
        (BOOLEAN, "true", True),
        (BOOLEAN, "False", False),
        (STRING, 94103, "94103"),
        (STRING, ["Oslo"], "Oslo"),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [INTEGER, NULL]}, "None", None),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"$ref": "#/$defs/room"}, '{"room": "1"}', {"room": 1}),
        ({"$ref": "#/$defs/room", "minProperties": 1}, {"room": "1"}, {"room": 1}),
    ],
)
def test_a_value_gets_its_declared_type(schema, written, meant):
    parameters = holding(schema, **{"$defs": {"room": ROOM}})
    assert problems(parameters, {"x": written})
    result = mended(parameters, {"x": written})
    assert (json.dumps(result), problems(parameters, result)) == (json.dumps({"x": meant}), [])


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        *((INTEGER, each) for each in ("20.5", 20.5, "007", "1,000", "twenty", "", True, "1e30")),
        *((NUMBER, each) for each in ("NaN", "1e999", "5 km", [1, 2], [])),
        *((BOOLEAN, each) for each in ("yes", 1, "1")),
        *((STRING, each) for each in (3.10, {"a": 1}, ["a", "b"])),
        *((STRINGS, each) for each in ("a, b", "ls -l", "", "[a]", "none", "{1, 2}", '["a"')),
        ({"enum": ["celsius"]}, "kelvin"),
    ],
)
def test_nothing_is_guessed(schema, written):
    assert problems(holding(schema), mended(holding(schema), {"x": written}))


def test_a_null_is_left_out_only_if_it_is_neither_allowed_nor_required():
    assert mended(holding(STRING), {"x": None}) == {}
    assert mended(holding(STRING, required=["x"]), {"x": None}) == {"x": None}
    assert mended(holding({"type": ["string", "null"]}), {"x": None}) == {"x": None}


def test_arguments_that_were_wrapped_once_more_are_unwrapped():
    assert mended(holding(INTEGER), {"arguments": {"x": "1"}}) == {"x": 1}
    own = {"type": "object", "properties": {"arguments": ROOM}}
    assert mended(own, {"arguments": {"room": 1}}) == {"arguments": {"room": 1}}


def _around(inner):
    return st.one_of(
        inner.map(lambda each: {"type": "array", "items": each}),
        inner.map(holding),
        st.lists(inner, min_size=1, max_size=3).map(lambda each: {"anyOf": each}),
    )


schemas = st.recursive(st.sampled_from([STRING, INTEGER, NUMBER, BOOLEAN, NULL, {}]), _around)
values = st.recursive(
    st.sampled_from([None, True, 7, 1.5, "7", "true", "[7]", "null", "a"]),
    lambda inner: st.lists(inner, max_size=2) | inner.map(lambda each: {"x": each}),
    max_leaves=4,
)


@given(schemas, values)
def test_it_agrees_with_another_validator_and_never_changes_what_is_valid(schema, value):
    parameters, arguments = holding(schema), {"x": value}
    is_valid = Draft202012Validator(parameters).is_valid(arguments)
    assert is_valid == (not problems(parameters, arguments))
    result = mended(parameters, arguments)
    assert json.dumps(result) == json.dumps(arguments) or not is_valid


def test_a_problem_names_its_place_and_stays_short():
    (problem,) = problems(holding({"type": "array", "items": INTEGER}), {"x": [1, "a" * 9000]})
    assert (problem[:6], problem[-9:], len(problem) < 400) == ("`x.1`:", '"integer"', True)


def doubling(levels):
    twice = [{"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)]
    return {"$ref": "#/$defs/0", "$defs": {str(n): s for n, s in enumerate([*twice, INTEGER])}}


def nested(levels):
    return {"allOf": [nested(levels - 1)]} if levels else INTEGER


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "dict", "required": ["y"]},
        {"required": "y"},
        {"$schema": "https://example.com/own", "required": ["y"]},
        holding({"$ref": "#/$defs/gone"}),
        holding({"$ref": "#"}),
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/a"}}},
        {"$ref": "#/$defs/a", "$defs": {"a": holding({"$ref": "#/$defs/a"})}},
        holding(INTEGER, unevaluatedProperties={"$ref": "#"}),
        holding(INTEGER, **{"$dynamicRef": "#"}),
        doubling(60),
        {"allOf": [holding(INTEGER)], "unevaluatedProperties": False},
        holding({"enum": list(range(100_000))}),
        {"properties": {str(n): STRING for n in range(5000)}, "required": ["y"]},
        holding({"not": {"pattern": "^(a+)+$"}}),
        holding({"oneOf": [{"pattern": "^(a+)+$"}, STRING]}),
        holding({"pattern": "("}),
        {"patternProperties": {"^(x*)*$": INTEGER}},
    ],
)
def test_a_schema_that_is_invalid_or_could_be_slow_gets_no_check(parameters):
    assert problems(parameters, {"x": "a" * 40 + "!"}) is None


@pytest.mark.parametrize(
    "parameters",
    [
        doubling(5),
        holding(nested(100)),
        holding({"pattern": r"^[\w.-]{1,64}$"}),
        {"properties": {"pattern": STRING, "$ref": STRING, "x": INTEGER}},
        {"$schema": "http://json-schema.org/draft-07/schema#", **holding(INTEGER)},
        holding({"type": "integer", "description": None}),
    ],
)
def test_their_harmless_relatives_are_checked(parameters):
    assert problems(parameters, {"x": "a" * 40 + "!"})


@pytest.mark.parametrize(
    "pattern", ["^(a+)+$", "^(a|aa)*$", "^(?=b)", r"^(b)\1$", "^b{900000}$", r"^\p{L}{150}$"]
)
def test_a_pattern_that_could_be_slow_is_left_out_and_the_rest_is_checked(pattern):
    parameters = holding({"type": "string", "pattern": pattern})
    assert problems(parameters, {"x": "a" * 40 + "!"}) == []
    assert problems(parameters, {"x": 1})


def test_a_problem_says_what_each_alternative_lacks():
    (problem,) = problems(holding({"anyOf": [INTEGER, NULL]}), {"x": ""})
    assert problem == '`x`: "" is not of type "integer", or "" is not of type "null"'


def test_a_remote_reference_fetches_nothing(tmp_path):
    (tmp_path / "s.json").write_text(json.dumps(INTEGER))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/s.json"
        for place in (url, (tmp_path / "s.json").as_uri()):
            for parameters in (holding({"$ref": place}), {"$schema": place}):
                assert problems(parameters, {"x": "a"}) is None
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_long_value_that_fails_many_subschemas_is_not_quoted_for_each():
    many = holding({"allOf": [{"maxLength": n} for n in range(1000)]})
    assert problems(many, {"x": "a" * 50_000}) == ["its arguments do not match the schema"]


def test_retyping_gives_up_where_it_would_take_long():
    many = {"type": "array", "items": {"anyOf": [INTEGER] * 900}}
    quoted = {"x": json.dumps(["1"] * 1000)}
    assert mended(holding(many), quoted) == quoted


def test_the_calls_of_one_choice_share_a_limit_of_work():
    checker = ArgumentChecker({"t": holding({"type": "array", "items": INTEGER})})
    assert checker.problems("t", {"x": ["a"] * 100_000}, 500_000) is None
    found = [bool(checker.problems("t", {"x": ["a"] * 4000}, 20_000)) for _ in range(4)]
    assert found == [True, True, False, False]
