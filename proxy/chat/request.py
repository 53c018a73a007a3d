"""What a client asked and who asked it, and what that means however it is spelt."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from proxy.chat.prefixes import Prefixes
from proxy.chat.wishes import Wishes
from proxy.config.capabilities import Capability
from proxy.config.model_settings import ModelSettings, ReasoningSettings
from proxy.config.schema import ANONYMOUS
from proxy.core.jsonio import JSON, Json, as_object, objects_in, positive_int

_HIDDEN = ReasoningSettings(mode="hide")
_JSON_FIELDS = frozenset(("response_format", "structured_outputs", "json_schema", "guided_json"))
# Engines refuse these in a stream, or leave them out of it.
_ONLY_IN_WHOLE_REPLIES = ("prompt_logprobs", "use_beam_search", "best_of", "audio", "functions")


class Kind(Enum):
    CHAT = auto()
    COMPLETION = auto()
    PLAIN = auto()  # embeddings and rerank
    MEDIA = auto()  # audio and images, whose replies may be sound, text or events
    LOOKUP = auto()  # in a model's vocabulary or template, which runs no model
    LOAD = auto()  # It asks only that a model be loaded or unloaded.


class Request(NamedTuple):
    # An API's reader gives these.
    kind: Kind
    path: str  # upstream
    body: Json
    content_type: str = JSON
    encode_form: Callable[[Json], bytes] | None = None  # for a body that is not JSON
    omitted: str = ""  # the kinds of thing that a translation left out
    # A translation has left images in tools' results, where not every engine takes them.
    has_result_images: bool = False
    expects_thinking: bool = True
    # These come on top of what its kind and its messages call for.
    needs: tuple[Capability, ...] = ()
    is_from_ollama: bool = False  # Its client expects what Ollama's own routes would do.
    cuts_inputs: bool = False  # Its inputs for embeddings may be cut to the window.
    may_truncate: bool = False  # Its oldest turns may be dropped, whatever its model's entry says.
    keep_alive: float | None = None  # seconds for which its model should stay loaded afterwards
    user: object = None  # the end user, where a translation leaves that field out
    backend: str = ""  # the only one that may serve it, if the operator has named one
    # The endpoint adds these.
    model: str = ""  # as the client spelt it
    streamed: bool = False
    client: str = ANONYMOUS
    cache_scope: str = ""  # Those with the same one may share a cache. It is empty if all may.
    priority: int = 0
    reasoning: ReasoningSettings | None = None  # from the header and the client's entry
    prefixes: Prefixes = Prefixes()
    program: str = ""  # This tells one client's programs apart.
    via: tuple[str, ...] = ()  # It has come through the Turnouts with these ids.
    wishes: Wishes | None = None  # These are from the last of those.

    def reasoning_on(self, model: ModelSettings) -> ReasoningSettings:
        own = self.reasoning
        settings = own.over(model.reasoning) if own else model.reasoning
        if self.expects_thinking or (own and "mode" in own.model_fields_set):
            return settings
        # A program that asked for no thinking takes the first block to be the answer.
        return _HIDDEN.over(settings) if settings.mode == "separate" else settings


def choices_in(body: Json) -> int:
    return positive_int(body.get("n_cmpl")) or positive_int(body.get("n")) or 1


def thought_reaches_content(body: Json, *, usually: bool) -> bool:
    """A request can switch the server's parser off, hide the thought, or leave no room for one."""
    if forces_format(body) or body.get("include_reasoning") is False:
        return False
    is_unparsed = body.get("reasoning_format") == "none" or body.get("separate_reasoning") is False
    return usually or is_unparsed


def asks_for_json(body: Json) -> bool:
    if _JSON_FIELDS.isdisjoint(body):
        return False
    structured = as_object(body.get("structured_outputs"))
    return as_object(body.get("response_format")).get("type") in (
        "json_object",
        "json_schema",
    ) or any(
        value not in (None, False)
        for value in (
            *(body.get("json_schema"), body.get("guided_json")),
            *(structured.get("json"), structured.get("json_object")),
        )
    )


def forces_format(body: Json) -> bool:
    """Whether a grammar applies, which a continuation would start from its beginning."""
    keys = ("grammar", "structured_outputs", "regex", "ebnf")
    guided = ("guided_regex", "guided_choice", "guided_grammar")
    kind = as_object(body.get("response_format")).get("type", "text")
    return kind != "text" or asks_for_json(body) or any(body.get(key) for key in keys + guided)


def declared_tools(body: Json) -> dict[str, Json]:
    """The parameter schema of each tool that the model may call."""
    if "tools" not in body:
        return {}
    choice = body.get("tool_choice")
    only = as_object(as_object(choice).get("function")).get("name")
    functions = (as_object(tool.get("function")) for tool in objects_in(body.get("tools")))
    return {
        function["name"]: as_object(function.get("parameters"))
        for function in functions
        if isinstance(function.get("name"), str)
        and choice != "none"
        and only in (None, function["name"])
    }


def forces_tool_call(body: Json) -> bool:
    return body.get("tool_choice") not in (None, "auto", "none")


def requires_a_call(body: Json) -> bool:
    """A list of allowed tools requires one only if its mode says so."""
    choice = as_object(body.get("tool_choice"))
    mode = as_object(choice.get("allowed_tools") or choice).get("mode")
    return forces_tool_call(body) and mode != "auto"


def can_be_streamed(body: Json) -> bool:
    """Whether a stream would give all that this request asks of a whole reply."""
    is_refused = body.get("logprobs") and body.get("tools")  # by llama.cpp
    return not (is_refused or any(map(body.get, _ONLY_IN_WHOLE_REPLIES)))
