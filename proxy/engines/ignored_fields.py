"""Fields that an engine would pass over without a word, though they change what is asked for."""

from proxy.chat import hosted_tools
from proxy.core.jsonio import Json

HOSTED = frozenset(("web_search_options", "moderation", "tools"))
OLD_TOOLS = frozenset(("functions",))
SPEECH = frozenset(("audio",))
# A client that does not know the engine may send one constraint in several spellings.
LLAMACPP_GRAMMARS = frozenset(("grammar", "json_schema"))
VLLM_GRAMMARS = frozenset(
    ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar")
)
SGLANG_GRAMMARS = frozenset(("regex", "ebnf"))
_GRAMMARS = LLAMACPP_GRAMMARS | VLLM_GRAMMARS | SGLANG_GRAMMARS | {"response_format"}
_OF_COMPLETIONS = ("echo", "best_of", "suffix")


def _asks_for_something(body: Json, name: str) -> bool:
    value = body.get(name)
    if name in _OF_COMPLETIONS and "messages" in body:
        return False
    if name in ("n", "best_of"):
        return value not in (None, 0, 1) and (name == "n" or value != body.get("n"))
    if name == "suffix":  # It is honoured for one prompt.
        return bool(value) and not isinstance(body.get("prompt"), str)
    if name == "tools":
        return hosted_tools.has_no_others(body)
    if name == "response_format":
        return bool(value) and value != {"type": "text"}
    return value is not None if name == "web_search_options" else bool(value)


def first_ignored(body: Json, ignored: frozenset[str]) -> str | None:
    for name in sorted(ignored.intersection(body)):
        is_said_otherwise = name in _GRAMMARS and any(
            _asks_for_something(body, other) for other in _GRAMMARS - ignored
        )
        if _asks_for_something(body, name) and not is_said_otherwise:
            return name
    return None
