"""Chat templates that refuse what each family's real template refuses, in its words."""

import json

import jinja2

from proxy.simulator.server import SimulatedServer
from tests.support.engines import REAL
from tests.support.wire import failing

_TURNS_ALTERNATE = """
{%- set turns = namespace(count=0) -%}
{%- for m in messages -%}
  {%- if not (loop.first and m.role == 'system') and m.role != 'tool' and not m.tool_calls -%}
    {%- if m.role != ['user', 'assistant'][turns.count % 2] -%}
      {{- raise_exception('After the optional system message, conversation roles must alternate '
                          + 'user/assistant/user/assistant/...') -}}
    {%- endif -%}
    {%- set turns.count = turns.count + 1 -%}
  {%- endif -%}
{%- endfor -%}
"""


def _refusing(*rules):
    """Each rule is a condition on the message `m`, and what is said when it holds."""
    checks = "".join(
        f"{{%- if {condition} -%}}{{{{- raise_exception('{words}') -}}}}{{%- endif -%}}"
        for condition, words in rules
    )
    return f"{{%- for m in messages -%}}{checks}{{%- endfor -%}}"


_USUAL_ROLES = "['system', 'user', 'assistant', 'tool']"
_RULES = {
    "qwen": _refusing(
        (f"m.role not in {_USUAL_ROLES}", "Unexpected message role."),
        ("m.role == 'system' and not loop.first", "System message must be at the beginning."),
        ("'user' not in messages | map(attribute='role') | list", "No user query found."),
    ),
    "mistral": _TURNS_ALTERNATE
    + _refusing(
        (
            "m.role == 'tool' and (m.tool_call_id or '') | length != 9",
            "Tool call IDs should be alphanumeric strings with length 9!",
        )
    ),
    "gemma": _refusing(
        ("m.role == 'system'", "System role not supported"),
        (
            "m.role != ['user', 'assistant'][loop.index0 % 2]",
            "Conversation roles must alternate user/assistant/user/assistant/...",
        ),
    ),
    "gpt-oss": _refusing(
        (
            "m.role == 'tool' and (loop.first or not (messages[loop.index0 - 1].tool_calls "
            "or messages[loop.index0 - 1].role == 'tool'))",
            "Message has tool role, but there was no previous assistant message with a tool call!",
        ),
        (
            "m.tool_calls and m.content and m.reasoning_content",
            "Cannot pass both content and thinking in an assistant message with tool calls!",
        ),
    ),
    "llama": _refusing(
        ("(m.tool_calls or []) | length > 1", "This model only supports single tool-calls at once!")
    ),
}
TEMPLATES = {name: rules + (REAL / "thinking.jinja").read_text() for name, rules in _RULES.items()}
_COMPILED = {name: jinja2.Template(text) for name, text in TEMPLATES.items()}


class Refusal(Exception):
    pass


def _refuse(words):
    raise Refusal(words)


def rendered(family, body):
    """As an engine would: it reads the calls' arguments and joins the parts of a text first."""
    messages = []
    for message in body["messages"]:
        for call in message.get("tool_calls") or ():
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                _refuse("Failed to parse tool call arguments as JSON: [json.exception.parse_error]")
        if isinstance(parts := message.get("content"), list):
            if any(part["type"] != "text" for part in parts):
                _refuse("image input is not supported - hint: if this is unexpected, add mmproj")
            message = {**message, "content": "\n".join(part["text"] for part in parts)}
        messages.append(message)
    return _COMPILED[family].render(messages=messages, raise_exception=_refuse)


def template_from(text):
    """A simulated server's `template`, from Jinja."""
    template = jinja2.Template(text)

    def render(body):
        if "messages" not in body:
            return str(body.get("prompt", ""))
        messages, arguments = body["messages"], dict(body.get("chat_template_kwargs") or {})
        if body.get("think") is False or body.get("reasoning_effort") == "none":
            arguments["enable_thinking"] = False
        closed = messages[-1] if body.get("continue_final_message") == "content" else None
        prompt = template.render(
            messages=messages[:-1] if closed else messages, tools=body.get("tools"), **arguments
        )
        if closed:  # llama.cpp writes this part itself.
            thought = f"<think>{closed['reasoning_content']}</think>"
            return prompt.removesuffix("<think>\n") + thought + closed["content"]
        return prompt

    return render


def chat_template(tools=True, calls=True, results=True, switch=True, opens=False):
    """A plain one, which can lack any of these parts."""
    parts = {
        "{% for tool in tools or [] %}TOOL {{ tool | tojson }}\n{% endfor %}": tools,
        "{% for m in messages %}": True,
        "{% if m.role != 'tool' %}{{ m.role }}: {{ m.content or '' }}\n{% endif %}": True,
        "{% for c in m.tool_calls or [] %}CALL {{ c.function | tojson }}\n{% endfor %}": calls,
        "{% if m.role == 'tool' %}RESULT {{ m.content }}\n{% endif %}": results,
        "{% endfor %}assistant: ": True,
        "<think>\n": opens,
        "{% if enable_thinking is false %}</think>{% endif %}": switch,
    }
    return template_from("".join(part for part, is_there in parts.items() if is_there) + "{{ '' }}")


class StrictServer(SimulatedServer):
    family = "qwen"

    def _refusal(self, received):
        if received.path != "/v1/chat/completions":
            return None
        try:
            self.prompt = rendered(self.family, received.body)
        except Refusal as refusal:
            if self.engine == "llamacpp":
                return failing(500, f"Error: Jinja Exception: {refusal}")
            return failing(400, str(refusal))
