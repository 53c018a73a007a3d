"""Ollama's own routes, for what its /v1 would lose."""

from functools import partial

from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in, positive_int
from proxy.engines.base import Detour

# Its /v1 ignores these.
LOST_IN_V1 = ("top_k", "min_p", "typical_p", "repeat_penalty", "repeat_last_n")
_OPTIONS = (*LOST_IN_V1, "temperature", "top_p", "seed", "presence_penalty", "frequency_penalty")


def messages_of(body: Json) -> list[Json]:
    return [native for message in body["messages"] for native in _messages(message)]


def _messages(message: Json) -> list[Json]:
    """Converts as Ollama does itself, with one message for each part."""
    role = message.get("role")
    content = message.get("content")
    natives: list[Json] = []
    for part in objects_in(content):
        image = part.get("image_url")
        if url := as_object(image).get("url", image):
            natives.append({"role": role, "images": [str(url).partition("base64,")[2]]})
        else:
            natives.append({"role": role, "content": part.get("text", "")})
    natives = natives or [{"role": role, "content": content or ""}]
    natives[-1]["thinking"] = message.get("reasoning")
    natives[-1]["tool_calls"] = list(map(_call, objects_in(message.get("tool_calls"))))
    natives[-1]["tool_call_id"] = message.get("tool_call_id")
    return natives


def _call(call: Json) -> Json:
    function = as_object(call.get("function"))
    arguments = jsonio.object_or_none(str(function.get("arguments"))) or {}
    return {"id": call.get("id"), "function": {**function, "arguments": arguments}}


def can_carry(body: Json) -> bool:
    """Whether this is a chat that has nothing which only /v1 could take or refuse."""

    def is_carried(part: Json) -> bool:
        image = part.get("image_url")
        url = as_object(image).get("url", image)
        return part.get("type") == "text" or (isinstance(url, str) and ";base64," in url[:100])

    parts = (part for each in body.get("messages", ()) for part in objects_in(each.get("content")))
    return "messages" in body and not body.get("logprobs") and all(map(is_carried, parts))


def detour_for(body: Json) -> Detour:
    """A prompt with no suffix is taken as it is, as a completion's is on any other engine."""
    stop = body.get("stop")
    effort = body.get("reasoning_effort")
    is_streamed = body.get("stream")
    options = {name: body[name] for name in _OPTIONS if name in body}
    options |= {
        "num_predict": body.get("max_tokens"),
        "stop": [stop] if type(stop) is str else stop,
    }
    wanted = as_object(body.get("response_format"))
    any_json = "json" if wanted.get("type") == "json_object" else None
    schema = as_object(wanted.get("json_schema")).get("schema") or any_json
    native = {"model": body["model"], "stream": is_streamed is True, "format": schema}
    native["options"] = {name: each for name, each in options.items() if each is not None}
    if "messages" in body:
        native |= {"messages": messages_of(body), "tools": body.get("tools")}
        native["think"] = False if effort == "none" else effort
    else:
        native |= {"prompt": body["prompt"], "suffix": body.get("suffix"), "think": False}
        native["raw"] = not body.get("suffix")
    return Detour(
        "/api/chat" if "messages" in body else "/api/generate",
        {name: each for name, each in native.items() if each is not None},
        partial(_as_in_v1, "delta" if is_streamed else "message"),
    )


def _as_in_v1(holder: str, line: Json) -> Json:
    message = as_object(line.get("message"))
    choice = Json(index=0)
    if "response" in line:
        choice["text"] = line["response"]
    else:
        calls = list(map(_call_as_in_v1, objects_in(message.get("tool_calls"))))
        choice[holder] = {"content": message.get("content"), "reasoning": message.get("thinking")}
        choice[holder]["tool_calls"] = calls
    if not line.get("done"):
        return {"choices": [choice]}
    prompt, output, reading, writing = (
        positive_int(line.get(name)) or 0
        for name in ("prompt_eval_count", "eval_count", "prompt_eval_duration", "eval_duration")
    )
    return {
        "choices": [choice | {"finish_reason": line.get("done_reason") or "stop"}],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        },
        "timings": {
            "prompt_ms": reading / 1e6,
            "predicted_ms": writing / 1e6,
            "predicted_n": output,
        },
    }


def _call_as_in_v1(call: Json) -> Json:
    function = as_object(call.get("function"))
    arguments = jsonio.dumps(function.get("arguments") or {}).decode()
    head = {"index": function.get("index", 0), "id": call.get("id"), "type": "function"}
    return head | {"function": {"name": function.get("name"), "arguments": arguments}}
