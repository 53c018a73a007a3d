"""The sentences of a timeline that say what was read of a prompt, when, and why."""

from collections.abc import Iterator

from proxy.core.jsonio import Json

_CAUSES = {
    "options": "The request changed its thinking switch, effort, `tool_choice` or template "
    "arguments, which the template writes into the prompt.",
    "template": "The template writes a turn differently once another follows it, usually by "
    "leaving out its thinking.",
    "reply": "The last reply did not come back as the model wrote it. Usually the client has left "
    "out its thinking, or was given none.",
    "truncated": "More old messages were dropped to fit the window, so all after them has moved. "
    "A longer window would help.",
    "moved": "The earlier prompt had gone to another backend.",
    "restarted": "The server had been started again since. A longer `idle_stop` would help, and so "
    "would `{cache}` in a llama-server's command.",
    "dropped": "The engine had dropped it from its cache.",
}
_MORE_CACHE = {
    "llamacpp": "A larger `--cache-ram` would keep more conversations.",
    "vllm": "A higher `--gpu-memory-utilization` would keep more conversations.",
    "sglang": "A higher `--mem-fraction-static` would keep more conversations.",
    "ollama": "A higher OLLAMA_NUM_PARALLEL would keep more conversations.",
}


def _change(details: Json) -> str:
    change = details["change"]
    other = (
        "the last turn" if details["is_same_conversation"] else "this client's last conversation"
    )
    where = f"Line {change['line']:,} of message {change['message']:,} ({change['role']})"
    if not change["message"]:
        where = f"Tool {change['line']:,} in the list of tools"
    return f"{where} is not as it was in {other}."


def _help(cause: str, details: Json) -> str:
    if cause == "dropped":
        return _MORE_CACHE.get(details["engine"], "")
    if cause == "template" and not details["read_ahead"]:
        return "With `read_ahead: true`, an idle engine would read it before the next turn comes."
    is_of_the_system = cause == "changed" and details["change"]["role"] in ("system", "developer")
    if is_of_the_system and not details["steady_prompt"]:
        return (
            "With `steady_prompt: true` on the model in routes.yaml, lines that vary would move to "
            "the first user message, and all before that would stay cached."
        )
    if is_of_the_system:
        return "`steady_prompt` moves a line once it has seen it vary, so the gain comes next time."
    return ""


def notes_on_the_cache(request: Json) -> Iterator[str]:
    if progress := request.get("prompt_progress"):
        yield f"The engine has read {progress['read']:,} of {progress['total']:,} prompt tokens."
    if tokens := request.get("read_ahead_tokens"):
        yield f"{tokens:,} tokens had been read ahead, while the engine was idle."
    if lines := request.get("moved_lines"):
        which = "1 line" if lines == 1 else f"{lines:,} lines"
        yield f"`steady_prompt` moved {which} of its system prompt to the first user message."
    if details := request.get("reread_details"):
        cause = request["reread"]
        cost = f", which took {details['seconds']:.2f} s" if details["seconds"] else ""
        why = _change(details) if details["change"] else _CAUSES[cause]
        yield f"About {request['reread_tokens']:,} tokens were read again{cost}. {why}"
        if words := _help(cause, details):
            yield words
