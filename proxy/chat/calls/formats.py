"""How each family of models writes a tool call. A reader begins just after its opening mark."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from proxy.chat.calls.cursor import Cursor, NotACall
from proxy.chat.calls.declared import declared_name, typed
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object

BARE = "{"
_KEY = re.compile(r'[^<>"\n]{0,200}')
_CALL_ID = re.compile(r"\w{0,64}")
_JSON_KEYS = frozenset(("name", "arguments", "parameters", "type", "id"))
# Qwen sometimes leaves a value's closer out.
_QWEN_VALUE_END = re.compile(
    r"</parameter>\s*(?=<parameter=|</function>)"
    r"|(?<=\n)(?=<parameter=|</function>\s*(?:</tool_call>|\Z))"
)
_GLM_VALUE_END = re.compile(r"</arg_value>\s*(?=<arg_key>|</tool_call>)")
_GEMMA_QUOTE = '<|"|>'
_GEMMA_STRING_END = re.compile(re.escape(_GEMMA_QUOTE))
_GEMMA_KEY = re.compile(r"[^:,{}<]{0,200}")
_GEMMA_WORD = re.compile(r"[^,{}\]<]{0,200}")
_HARMONY_HEADER = re.compile(r"(?:(?!<\|message\|>).){0,300}")
_HARMONY_RECIPIENT = re.compile(r"\bto=(\S+)")


class Call(NamedTuple):
    name: str
    arguments: Json


def _call(name: object, arguments: object, cursor: Cursor) -> Call:
    if isinstance(arguments, str):
        arguments = jsonio.object_or_none(arguments)
    declared = declared_name(name, cursor.tools) if isinstance(name, str) else None
    if declared is None or not isinstance(arguments, dict):
        raise NotACall
    return Call(declared, arguments)


def _json_calls(cursor: Cursor) -> list[Call]:
    """One object with a name and arguments, or a list of them."""
    value = cursor.json_value()
    calls = map(as_object, value if isinstance(value, list) else [value])
    return [_call(each.get("name"), _arguments_of(each), cursor) for each in calls]


def _arguments_of(call: Json) -> object:
    """Arguments under any other key would have to be guessed."""
    absent: Json | None = {} if _JSON_KEYS.issuperset(call) else None
    return call.get("arguments", call.get("parameters", absent))


def _bare_json(cursor: Cursor) -> list[Call]:
    """Llama's tag is optional. An answer can be such JSON too, so nothing else may be in it."""
    start = cursor.at - len(BARE)
    if cursor.take_if('"type"'):
        for part in (":", '"function"', ","):
            cursor.take(part)
    # A Python dict is not read, but it is held until its name is known.
    for parts in (('"name"', "'name'"), (":",), ('"', "'")):
        cursor.take(*parts)
    name = cursor.tool_name()
    cursor.take('"', "'")
    cursor.at = start
    written = cursor.json_value()
    call = _call(name, written.get("arguments", written.get("parameters")), cursor)
    parameters = as_object(cursor.tools[name].get("properties"))
    if not _JSON_KEYS.issuperset(written) or call.arguments.keys() - parameters:
        raise NotACall
    return [call]


def _in_tool_call_tags(cursor: Cursor) -> list[Call]:
    """Hermes, Qwen3-Coder and GLM share the tag."""
    if following := cursor.peek("{", "[", "<function="):
        return [] if following == "<function=" else _json_calls(cursor)
    name = cursor.tool_name()
    arguments = {}
    while cursor.take("<arg_key>", "</tool_call>") == "<arg_key>":
        key = cursor.word(_KEY)
        cursor.take("</arg_key>")
        cursor.take("<arg_value>")
        arguments[key] = typed(cursor.text_before(_GLM_VALUE_END), key, cursor.tools[name])
    return [Call(name, arguments)]


def _qwen(cursor: Cursor) -> list[Call]:
    name = cursor.tool_name()
    arguments = {}
    cursor.take(">")
    while cursor.take("<parameter=", "</function>") == "<parameter=":
        key = cursor.word(_KEY)
        cursor.take(">")
        value = cursor.text_before(_QWEN_VALUE_END).removeprefix("\n").removesuffix("\n")
        arguments[key] = typed(value, key, cursor.tools[name])
    return [Call(name, arguments)]


def _gemma(cursor: Cursor) -> list[Call]:
    cursor.take("call:")
    name = cursor.tool_name()
    cursor.take("{")
    return [Call(name, _gemma_object(cursor, cursor.tools[name]))]


def _gemma_object(cursor: Cursor, schema: Json) -> Json:
    members = {}
    while not cursor.take_if("}"):
        is_quoted = cursor.peek(_GEMMA_QUOTE, '"')
        key = _gemma_value(cursor, "", {}) if is_quoted else cursor.word(_GEMMA_KEY)
        cursor.take(":")
        members[key] = _gemma_value(cursor, key, schema)
        if cursor.take(",", "}") == "}":
            break
    return members


def _gemma_value(cursor: Cursor, key: str, schema: Json) -> Any:
    opener = cursor.take_if(_GEMMA_QUOTE, "{", "[")
    if opener == _GEMMA_QUOTE:
        return cursor.text_before(_GEMMA_STRING_END)
    if opener == "{":
        return _gemma_object(cursor, {})
    if opener == "[":
        items = []
        while not cursor.take_if("]"):
            items.append(_gemma_value(cursor, "", {}))
            if cursor.take(",", "]") == "]":
                break
        return items
    if cursor.peek('"'):
        return cursor.json_value()
    if word := cursor.word(_GEMMA_WORD):
        return typed(word, key, schema)
    raise NotACall


def _mistral(cursor: Cursor) -> list[Call]:
    if cursor.peek("{", "["):
        return _json_calls(cursor)
    name = cursor.tool_name()
    if cursor.take_if("[CALL_ID]"):
        cursor.word(_CALL_ID)
    cursor.take_if("[ARGS]")
    return [_call(name, cursor.json_value(), cursor)]


def _harmony(cursor: Cursor) -> list[Call]:
    recipient = _HARMONY_RECIPIENT.search(cursor.word(_HARMONY_HEADER))
    if recipient is None:
        raise NotACall
    cursor.take("<|message|>")
    return [_call(recipient[1], cursor.json_value(), cursor)]


def _deepseek(cursor: Cursor) -> list[Call]:
    cursor.take_if("function<｜tool▁sep｜>")  # DeepSeek V3 writes this, and fences its JSON.
    name = cursor.tool_name()
    if is_fenced := cursor.take("<｜tool▁sep｜>", "```") == "```":
        cursor.take_if("json")
    call = _call(name, cursor.json_value(), cursor)
    if is_fenced:
        cursor.take("```")
    return [call]


def _kimi(cursor: Cursor) -> list[Call]:
    name = cursor.tool_name()
    cursor.take("<|tool_call_argument_begin|>")
    return [_call(name, cursor.json_value(), cursor)]


def _invoke(prefix: str, cursor: Cursor) -> list[Call]:
    """Reads MiniMax's calls, and DeepSeek's since V3.2, whose tags have a prefix."""
    parameter = f'<{prefix}parameter name="'
    closer = f"</{prefix}invoke>"
    value_end = re.compile(rf"</{prefix}parameter>\s*(?={parameter}|{closer})")
    name = cursor.tool_name()
    arguments = {}
    cursor.take('"')
    if cursor.take(">", "/>") == "/>":
        return [Call(name, {})]
    if cursor.peek("{"):
        arguments = cursor.json_value()
    while cursor.take(parameter, closer) == parameter:
        key = cursor.word(_KEY)
        cursor.take('"')
        stated = cursor.take_if('string="true"', 'string="false"')
        cursor.take(">")
        value = cursor.text_before(value_end)
        schema = {} if stated else cursor.tools[name]
        arguments[key] = value if "true" in stated else typed(value, key, schema)
    return [Call(name, arguments)]


def _wrapper(cursor: Cursor) -> list[Call]:
    return []


_DSML = ("｜DSML｜", "｜DSML｜ ")
_SECTIONS = ("｜DSML｜function_calls", "｜DSML｜tool_calls", "｜DSML｜ calls")
_SECTIONS_OF_OTHERS = ("minimax:tool_call", "seed:tool_call")

READERS: dict[str, Callable[[Cursor], list[Call]]] = {
    "<tool_call>": _in_tool_call_tags,
    "<function=": _qwen,
    "<|tool_call>": _gemma,
    "[TOOL_CALLS]": _mistral,
    "<|start|>assistant": _harmony,
    "<|channel|>": _harmony,
    "<｜tool▁call▁begin｜>": _deepseek,
    "<|tool_call_begin|>": _kimi,
    **{f'<{prefix}invoke name="': partial(_invoke, prefix) for prefix in ("", *_DSML)},
    "<|python_tag|>": _json_calls,
    "<|tool_call|>": _json_calls,
    BARE: _bare_json,
    **{f"<{name}>": _wrapper for name in (*_SECTIONS, *_SECTIONS_OF_OTHERS)},
    **dict.fromkeys(
        ("<｜tool▁calls▁begin｜>", "<|tool_calls_section_begin|>", "<|end|>"), _wrapper
    ),
}
# What may stand between calls and after them.
CLOSERS = (
    *("</tool_call>", "<tool_call|>", "<|tool_response>", "<|call|>", "<|eom_id|>", "</s>", ";"),
    *("<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
    *("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    *(f"</{name}>" for name in (*_SECTIONS, *_SECTIONS_OF_OTHERS)),
)
