"""Who speaks when. A longer history is mended to begin as the shorter one did, for the cache."""

from proxy.chat.history import is_blank
from proxy.chat.repairs.messages import Messages, as_tagged_turn, calls_of, joined, runs, said_by
from proxy.core.jsonio import Json, as_object

ROLES = ("system", "developer", "user", "assistant", "tool")
_SYNONYMS = {"human": "user", "ai": "assistant", "model": "assistant", "bot": "assistant"}
# These stand in for turns that a template insists on, and that nobody took.
_OPENING = said_by("user", "[The conversation begins.]")
_GO_ON = said_by("user", "Continue.")
_ACKNOWLEDGEMENT = said_by("assistant", "OK.")


def developer_role(messages: Messages) -> Messages:
    return [{**m, "role": "system"} if m["role"] == "developer" else m for m in messages]


def unknown_role(messages: Messages) -> Messages:
    def known(message: Json) -> Json:
        role = _SYNONYMS.get(message["role"].lower(), message["role"].lower())
        if role in ROLES:
            return {**message, "role": role}
        return as_tagged_turn("tool_response" if role == "function" else "message", message)

    return list(map(known, messages))


def empty_messages(messages: Messages) -> Messages:
    """A user's turn keeps its place, and a final assistant message is there to be continued."""
    mended = []
    for position, message in enumerate(messages, 1):
        if message["role"] in ("user", "tool"):
            mended.append({**message, "content": "[Empty]"} if is_blank(message) else message)
        elif position == len(messages) or not is_blank(message):
            mended.append(message)
    return mended


def late_system(messages: Messages) -> Messages:
    """A late system message stays where it is, as a note in the turn beside it."""
    turns: list[Messages] = []  # each becomes one message
    notes: Messages = []
    for message in messages:
        role = message["role"]
        if role == "system" and turns and turns[-1][0]["role"] == "system":
            turns[-1].append(message)
        elif role == "system" and turns:
            notes.append(as_tagged_turn("system-message", message))
        elif role == "tool" or not notes:  # Nothing may part a call from its results.
            turns.append([message])
        elif _place(notes, turns) and role == "user":
            turns[-1].append(message)
        else:
            turns.append([message])
    if notes:
        _place(notes, turns)
    return list(map(joined, turns))


def _place(notes: Messages, turns: list[Messages]) -> bool:
    """Empties `notes` into the latest turn, or into a new one. Returns whether it is new."""
    # No user turn may follow a result, or templates drop the reasoning that came before.
    if is_new := turns[-1][0]["role"] not in ("user", "tool"):
        turns.append([])
    turns[-1] += notes
    notes.clear()
    return is_new


def system_as_user(messages: Messages) -> Messages:
    first, *rest = messages = late_system(messages)
    if first["role"] != "system":
        return messages
    opening = [{**first, "role": "user"}, *(m for m in rest[:1] if m["role"] == "user")]
    return [joined(opening), *rest[len(opening) - 1 :]]


def _system_length(messages: Messages) -> int:
    others = (n for n, m in enumerate(messages) if m["role"] not in ("system", "developer"))
    return next(others, len(messages))


def no_user_turn(messages: Messages) -> Messages:
    def is_a_query(message: Json) -> bool:
        text = str(message.get("content")).strip()
        is_result = text.startswith("<tool_response>") and text.endswith("</tool_response>")
        return message["role"] == "user" and not is_result

    if any(map(is_a_query, messages)):
        return messages
    start = _system_length(messages)
    return [*messages[:start], _OPENING, *messages[start:]]


def final_assistants(body: Json) -> Json:
    *earlier, last = runs(body["messages"])
    if last[0]["role"] != "assistant" or len(last) == 1:
        return body
    ending = [joined(last)] if body.get("continue_final_message") else [*last, _GO_ON]
    return {**body, "messages": [*(message for run in earlier for message in run), *ending]}


def prefill(body: Json, *, only_if_thinking: bool) -> Json:
    switch = as_object(body.get("chat_template_kwargs")).get("enable_thinking")
    if only_if_thinking and switch is False:
        return body
    if body["messages"][-1]["role"] != "assistant" or body.get("continue_final_message"):
        return body
    return {**body, "messages": [*body["messages"], _GO_ON]}


def alternation(messages: Messages) -> Messages:
    """Turns are counted as Mistral's templates count them, which pass over calls and results."""
    start = _system_length(messages)
    mended = messages[:start]
    for run in runs(messages[start:]):
        role = run[0]["role"]
        if len(mended) == start and role != "user":
            mended.append(_OPENING)
        elif role == "user" and mended and (mended[-1]["role"] == "tool" or calls_of(mended[-1])):
            mended.append(_ACKNOWLEDGEMENT)
        mended += [joined(run)] if role in ("user", "assistant") else run
    return mended
