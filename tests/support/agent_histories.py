"""Conversations in the shapes that agents send, each on its own API and in the middle of a task.

Each text that must reach the model is a word of the form `w1`.
"""

import json

from tests.support.client import CHAT, assistant, user
from tests.support.histories import calling, developer, result, system

_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "description": "A path."}},
    "required": ["path"],
}
_READ = {"name": "read_file", "description": "Reads w900."}
TOOLS = [{"type": "function", "function": _READ | {"parameters": _SCHEMA}}]


def _path(word):
    return json.dumps({"path": word})


def _texts(*words, kind="text"):
    return [{"type": kind, "text": each} for each in words]


def _use(identity, word):
    return {"type": "tool_use", "id": identity, "name": "read_file", "input": {"path": word}}


def _used(identity, content):
    return {"type": "tool_result", "tool_use_id": identity, "content": content}


def _thought():
    return {"type": "thinking", "thinking": "Hm.", "signature": ""}


_CLAUDE_CODE = {
    "max_tokens": 100,
    "system": _texts("w1", "w2"),
    "tools": [_READ | {"input_schema": _SCHEMA}],
    "messages": [
        user(_texts("<system-reminder>w3</system-reminder>", "w4")),
        system("w5"),
        assistant([_thought(), *_texts("w6"), _use("toolu_01A", "w7"), _use("toolu_01B", "w8")]),
        user([_used("toolu_01A", _texts("w9", "w10")), _used("toolu_01B", "w11"), *_texts("w12")]),
        assistant([_thought(), *_texts("w13")]),
        user("w14"),
        assistant([_thought(), *_texts("w15"), _use("toolu_01C", "w16")]),
        user([_used("toolu_01C", "w17")]),
    ],
}


def _said(role, *words):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": _texts(*words, kind=kind)}


def _round(identity, path, output):
    call = {"call_id": identity, "name": "read_file", "arguments": _path(path)}
    done = {"type": "function_call_output", "call_id": identity, "output": output}
    return {"type": "function_call", **call}, done


_CODEX = {
    "instructions": "w1",
    "tools": [{"type": "function", **_READ, "parameters": _SCHEMA}],
    "input": [
        *(_said("developer", "w2", "w3"), _said("user", "w4"), _said("user", "w5")),
        {"type": "reasoning", "summary": [], "content": _texts("Hm.", kind="reasoning_text")},
        *(_said("assistant", "w6"), *_round("call_a", "w7", "w8"), _said("assistant", "w9")),
        *(_said("developer", "w10"), _said("user", "w11")),
        *(*_round("call_b", "w12", "w13"), *_round("call_c", "w14", "w15")),
    ],
}
_HERMES = {
    "tools": TOOLS,
    "messages": [
        *(system("w1"), user("w2"), calling("a", arguments=_path("w3"), text="")),
        *(result("a", '{"content": "w4"}'), assistant("w5"), user("w6")),
        *(calling("b", arguments=_path("w7"), text="w8"), result("b", "w9"), user("w10")),
    ],
}
_OPENCODE = {
    "tools": TOOLS,
    "messages": [
        *(system("w1"), system("w2"), user(_texts("w3", "w4"))),
        *(
            calling("a", arguments=_path("w5"), text="w6", reasoning_content="Hm."),
            result("a", "w7"),
        ),
        *(assistant("w8", reasoning_content="Hm."), developer("w9"), user("w10")),
        *(calling("b", arguments=_path("w11"), reasoning_content="Hm."), result("b", "w12")),
    ],
}
_HOME_ASSISTANT = {
    "stream": False,
    "tools": TOOLS,
    "messages": [
        *(system("w1"), user("w2")),
        assistant(
            "", tool_calls=[{"function": {"name": "read_file", "arguments": {"path": "w3"}}}]
        ),
        {"role": "tool", "content": "w4"},
    ],
}
AGENTS = {
    name: (path, {"model": "sim", **body})
    for name, path, body in (
        ("Claude Code", "/v1/messages", _CLAUDE_CODE),
        ("Codex", "/v1/responses", _CODEX),
        ("Hermes", CHAT, _HERMES),
        ("OpenCode", CHAT, _OPENCODE),
        ("Home Assistant", "/api/chat", _HOME_ASSISTANT),
    )
}
