"""Tools for a model whose template has no place for them."""

from proxy.chat.calls.as_text import spaced_json
from proxy.chat.repairs.fields import named_tool_choice
from proxy.chat.repairs.messages import after_the_system_prompt
from proxy.chat.repairs.past_calls import tools_as_text
from proxy.core.jsonio import Json, objects_in

_TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
_LIST = "# Tools\n\nYou can call the functions that are listed here:\n<tools>\n{}\n</tools>"
_IN_TAGS = (
    "To call one, end your reply with its name and its arguments as JSON, in exactly this form:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <arguments-object>}\n</tool_call>\n'
    "Its result then comes to you in <tool_response> tags. Use that result to go on."
)
_BY_EXAMPLE = "To call one, end your reply with a call in exactly the form of this example:\n{}"


def _rules(body: Json) -> list[str]:
    if body.get("tool_choice") == "none":
        return ["Do not call any of them in this reply."]
    rules = ["You must call one in this reply."] * (body.get("tool_choice") == "required")
    return rules + ["Make at most one call."] * (body.get("parallel_tool_calls") is False)


def tools_in_prompt(body: Json, example: str | None) -> Json:
    """They are described after the system prompt.

    `example` is a call as the template writes it. With one, the engine goes on handling the calls.
    With none, calls and results become text too, and the engine is told nothing of any tool.
    """
    body = named_tool_choice(body)
    if not (tools := objects_in(body.get("tools"))):
        return body
    listing = _LIST.format("\n".join(map(spaced_json, tools)))
    how = _BY_EXAMPLE.format(example) if example else _IN_TAGS
    description = "\n\n".join([listing, how, *_rules(body)])
    messages = body["messages"]
    if not example:
        messages = tools_as_text(messages)
        body = {name: value for name, value in body.items() if name not in _TOOL_FIELDS}
    return {**body, "messages": after_the_system_prompt(description, messages)}
