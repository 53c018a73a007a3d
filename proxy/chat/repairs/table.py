"""Every repair of a request, with the refusals that call for it, in the order of application."""

import re
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from proxy.chat.calls.as_text import SYNTAXES
from proxy.chat.parts import AUDIO, IMAGES, VIDEOS
from proxy.chat.repairs import content, fields, images, past_calls, roles, schemas
from proxy.chat.repairs.messages import Messages
from proxy.chat.repairs.tools_in_prompt import tools_in_prompt
from proxy.chat.repairs.traits import Trait, has_trait
from proxy.config.repair_names import Repair
from proxy.core.jsonio import Json

Details = tuple[str, ...]
_LONGEST_NAME = 40
_MOST_NAMES = 32
_GUESS = ("guess",)
_UNCHECKED_TOO = ("unchecked",)  # This goes for one request, and is never remembered.


class Quirk(NamedTuple):
    """A repair that one model on one backend needs."""

    repair: Repair
    details: Details = ()  # what its refusal or its template showed about that
    traits: tuple[Trait, ...] = ()  # With any, only a request that has one of them needs it.


Quirks = tuple[Quirk, ...]
_Mend = Callable[[Json, Details], Json]


class _RepairRow(NamedTuple):
    mend: _Mend
    refusal: re.Pattern[str]
    # It is given the refusal's message, the body that was refused, and the details known so far.
    learn: Callable[[str, Json, Details | None], Details] = lambda *_: ()


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


def _of_body(mend: Callable[[Json], Json], *refusals: str) -> _RepairRow:
    return _RepairRow(lambda body, _: mend(body), _words(*refusals))


def _of_messages(mend: Callable[[Messages], Messages], *refusals: str) -> _RepairRow:
    return _of_body(lambda body: {**body, "messages": mend(body["messages"])}, *refusals)


def _of_media(kinds: tuple[str, ...], *refusals: str) -> _RepairRow:
    def mend(body: Json, limit: Details) -> Json:
        allowed = int(limit[0]) if limit and limit[0].isdecimal() else 0
        return {**body, "messages": content.old_media(body["messages"], kinds, allowed)}

    return _RepairRow(
        mend, _words(*refusals), lambda text, *_: (*re.findall(r"At most (\d{1,6})", text),)
    )


def _of_names(
    mend: Callable[[Messages, Details], Messages],
    find: Callable[[Messages], list[str]],
    *refusals: str,
) -> _RepairRow:
    """Each refusal removes one more name, so that those which the server does take stay."""

    def learn(refusal: str, refused: Json, known: Details | None) -> Details:
        known = known or ()
        names = [n for n in find(refused["messages"]) if n not in known and len(n) < _LONGEST_NAME]
        names.sort(key=lambda name: name not in refusal)
        return (*known, *names[:1])[-_MOST_NAMES:]

    return _RepairRow(
        lambda body, names: {**body, "messages": mend(body["messages"], names)},
        _words(*refusals),
        learn,
    )


def _tools_as_text(body: Json, details: Details) -> Json:
    """The name of a syntax means that the template shows results by itself."""
    if details and details[0] in SYNTAXES:
        return {**body, "messages": past_calls.calls_as_text(body["messages"], details[0])}
    return {**body, "messages": past_calls.tools_as_text(body["messages"])}


def _image_format(body: Json, details: Details) -> Json:
    messages = images.image_format(body["messages"])
    if details == _UNCHECKED_TOO:
        messages = [*images.without_unchecked_media(messages[:-1]), *messages[-1:]]
    return {**body, "messages": messages}


_ROLE = (
    r"(?:unexpected|invalid|unknown|unsupported)(?: message)? role|role\W{0,2} (?:must|should) be"
    r"|roles are supported|roles? (?:is )?not supported|'role'\)"
)
_ALTERNATE = r"roles must alternate"
_AFTER_ROLE = r"Unexpected role '%s' after role"
_NO_RESULTS = r"Not the same number of function calls"
_SCHEMA = r"JSON schema (?:conversion failed|error)"
_GRAMMAR = r"failed to parse grammar"
NO_MEDIA = r"{0} inputs? (?:is|are) not supported|At most \d+ {0}|does not support {0}"
NOT_MULTIMODAL = r"not a multimodal model|not support multimodal|only supports text input"

TABLE: dict[Repair, _RepairRow] = {
    Repair.EFFORT_LEVEL: _RepairRow(
        fields.effort_level,
        _words(
            r"reasoning[ _.]effort|(?:reasoning|think) value",
            r"does not support thinking|Model settings are not supported",
        ),
        fields.accepted_levels,
    ),
    Repair.TEMPLATE_ARGUMENTS: _of_body(
        fields.template_arguments, r"chat_template(?:_kwargs)?\W{0,2} is not supported"
    ),
    Repair.THINKING_BUDGET: _of_body(fields.thinking_budget, r"thinking_token_budget"),
    Repair.STREAM_OPTIONS: _of_body(fields.stream_options, r"stream.options.{0,30} only"),
    Repair.EMPTY_TOOLS: _of_body(
        fields.empty_tools,
        r"tools\W{0,2} (?:must not be|cannot be) (?:an )?empty|`tools` must be set",
        r"tool.choice.{0,20} (?:requires|is only allowed)|tools param requires",
    ),
    Repair.NAMED_TOOL_CHOICE: _of_body(
        fields.named_tool_choice, r"Invalid tool_choice|for `function`: .{0,20} in `tool_choice`"
    ),
    Repair.JSON_FORMAT: _of_body(
        fields.json_format, r"'response_format', 'type'\).{0,60}'text' or 'json_object'"
    ),
    Repair.SCHEMA_PATTERNS: _of_body(
        schemas.schema_patterns,
        r"Pattern must start with|Unbalanced \w+|in curly brackets|(?:unsupported|invalid) pattern",
        r"is not a 'regex'",
        _GRAMMAR,
    ),
    Repair.SCHEMA_BOUNDS: _of_body(schemas.schema_bounds, _GRAMMAR, r"min_value or max_value"),
    Repair.SCHEMA_TYPE_LISTS: _of_body(
        schemas.schema_type_lists, r"cannot unmarshal array into .{0,100}\.type of type string"
    ),
    Repair.SCHEMA_SHAPES: _of_body(
        schemas.schema_shapes,
        _SCHEMA,
        r"Unrecognized schema|Failed to parse tools|invalid 'parameters' schema",
        r"Invalid tool schema|cannot unmarshal .{0,100}tools\.function",
    ),
    Repair.NULL_FIELDS: _of_messages(
        content.null_fields,
        r"must contain (?:either )?'content'|invalid message content type|but is null",
        r"NoneType|'content'\).{0,40}(?:valid string|required)|has no attribute 'content'",
        r"single tool-calls|tool_calls.{0,40}empty array",
    ),
    Repair.EXTRA_FIELDS: _of_names(
        content.extra_fields,
        content.unusual_fields,
        r"Extra inputs are not permitted|should be equal",
    ),
    Repair.OLD_IMAGES: _of_media(
        IMAGES,
        NO_MEDIA.format("image"),
        r"data required for image input",
        r'can only concatenate str \(not "list"',  # a template that takes nothing but text
        NOT_MULTIMODAL,
    ),
    Repair.OLD_VIDEOS: _of_media(VIDEOS, NO_MEDIA.format("video"), NOT_MULTIMODAL),
    Repair.OLD_AUDIO: _of_media(AUDIO, NO_MEDIA.format("audio"), NOT_MULTIMODAL),
    Repair.UNKNOWN_PARTS: _of_names(
        content.unknown_parts,
        content.unusual_parts,
        r"unsupported content\[\]\.type|content (?:part|chunk) type|invalid message format",
        r"Unexpected item type|(?:blocks|chunks) are supported|thinking content parts",
        r"Missing 'type' field",
    ),
    Repair.MISPLACED_IMAGES: _of_messages(
        content.misplaced_images, r"cannot contain (?:images|videos)|cannot be used in \w+ message"
    ),
    Repair.IMAGE_FORMAT: _RepairRow(
        _image_format,
        _words(
            r"failed to (?:load|download|decode|process) (?:the )?image|cannot identify image",
            r"invalid (?:url|uri|base64|image)|image: unknown format|image file is truncated",
            r"unsupported image|Error while loading data|must be base64 encoded",
        ),
    ),
    Repair.INCOMPLETE_CALLS: _of_messages(
        past_calls.incomplete_calls,
        r"(?:Missing|Unsupported) tool call (?:type|function|name)|key 'arguments' not found",
        r"but is null|function\.name' is required|Duplicate tool call id|tool_call_id",
        r"Tool call id (?:has to be defined|must be a non-empty|'null')",
    ),
    Repair.BROKEN_ARGUMENTS: _of_messages(
        past_calls.broken_arguments,
        r"tool call (?:function\.)?arguments|item pairs from a mapping|'items' for type",
        r"line \d+ column \d+ \(char \d+\)|function\.arguments|'arguments'\)",
    ),
    Repair.TOOLS_IN_PROMPT: _RepairRow(
        lambda body, example: tools_in_prompt(body, example[0] if example else None),
        _words(
            r"does not support tools|tools param requires",
            r"tool.choice.{0,40} requires --(?:enable-auto-tool-choice|tool-call-parser)",
        ),
    ),
    Repair.DEVELOPER_ROLE: _of_messages(roles.developer_role, _ROLE, _ALTERNATE),
    Repair.UNKNOWN_ROLE: _of_messages(roles.unknown_role, _ROLE, _ALTERNATE),
    Repair.ORPHAN_RESULTS: _of_messages(
        past_calls.orphan_results,
        r"no previous assistant message with a tool call|Tool message outside|Invalid messages at",
        r"Unexpected tool call id|No tool calls but found|must be a response to a prece",
        _AFTER_ROLE % "tool",
        _NO_RESULTS,
        _ALTERNATE,
    ),
    Repair.MISSING_RESULTS: _of_messages(
        past_calls.missing_results,
        r"Cannot continue an assistant message that contains|must be followed by tool messages",
        _NO_RESULTS,
    ),
    Repair.SHORT_CALL_IDS: _of_messages(
        past_calls.short_call_ids, r"Tool call ids? .{0,200}length (?:of )?9"
    ),
    Repair.EMPTY_MESSAGES: _of_messages(
        roles.empty_messages,
        r"must have (?:a string or|either content|content)|Invalid assistant message",
        r"content.{0,20}(?:must not be|cannot be|non-)\s?empty",
    ),
    Repair.LATE_SYSTEM: _of_messages(
        roles.late_system,
        r"system (?:message|prompt|role)s? (?:must|can only|should|(?:is|are) only)",
        r"only (?:one|a single) system|multiple system",
        _AFTER_ROLE % "system",
        _ROLE,
        _ALTERNATE,
    ),
    Repair.SYSTEM_AS_USER: _of_messages(
        roles.system_as_user, r"System (?:role|message|prompt)s? (?:is |are )?not supported"
    ),
    Repair.NO_USER_TURN: _of_messages(
        roles.no_user_turn, r"no user query|no first user message|at least one user message"
    ),
    Repair.FINAL_ASSISTANTS: _of_body(roles.final_assistants, r"2 or more assistant messages"),
    Repair.PREFILL: _RepairRow(
        lambda body, details: roles.prefill(body, only_if_thinking=bool(details)),
        _words(r"prefill is incompatible|Expected last role User|last message is from the assis"),
        lambda refusal, *_: ("thinking",) if "enable_thinking" in refusal else (),
    ),
    Repair.ALTERNATION: _of_messages(
        roles.alternation,
        r"must (?:start|begin) with a user|first message must be",
        _ALTERNATE,
        _AFTER_ROLE % "(?:user|assistant)",
    ),
    Repair.PARALLEL_CALLS: _of_messages(past_calls.parallel_calls, r"single tool-calls"),
    Repair.TEXT_BESIDE_CALLS: _of_messages(
        past_calls.text_beside_calls, r"tool_calls, but not both|content cannot be used together"
    ),
    Repair.TEXT_BESIDE_THINKING: _of_messages(
        past_calls.text_beside_thinking, r"both content and thinking"
    ),
    Repair.TOOLS_AS_TEXT: _RepairRow(_tools_as_text, _words(_ROLE, _ALTERNATE)),
    Repair.TEXT_PARTS: _of_messages(
        content.text_parts,
        r"can only concatenate \w+ \(not|Invalid (?:system|user) message|Unexpected content type",
        r"'content'\).{0,40}valid string|content.{0,20} must be a string",
    ),
}
# Each template has its own words. When none is known, the likeliest causes are tried in turn.
_FROM_A_TEMPLATE = _words(
    r"Jinja Exception|TemplateError|rendering prompt with jinja|While executing \w+ at line"
)
_LIKELIEST = (
    *(Repair.DEVELOPER_ROLE, Repair.LATE_SYSTEM, Repair.ORPHAN_RESULTS, Repair.MISSING_RESULTS),
    *(Repair.BROKEN_ARGUMENTS, Repair.NO_USER_TURN, Repair.EMPTY_MESSAGES, Repair.ALTERNATION),
    *(Repair.TEXT_PARTS, Repair.TOOLS_AS_TEXT),
)


def mended(body: Json, quirks: Quirks, allowed: Container[Repair]) -> tuple[Json, list[Repair]]:
    """The body, and the repairs that changed it."""
    made: list[Repair] = []
    for repair, details, traits in quirks:
        if repair in allowed and (not traits or any(has_trait(body, each) for each in traits)):
            body, before = TABLE[repair].mend(body, details), body
            made += [repair] if body != before else []
    return body, made


def _suspects(refusal: str, refused: Json, quirks: Quirks) -> Iterator[Quirk]:
    details = {quirk.repair: quirk.details for quirk in quirks}
    known = {quirk.repair for quirk in quirks if not quirk.traits}
    for repair, row in TABLE.items():
        if row.refusal.search(refusal):
            yield Quirk(repair, row.learn(refusal, refused, details.get(repair)))
            if repair is Repair.IMAGE_FORMAT:
                yield Quirk(repair, _UNCHECKED_TOO)
    if _FROM_A_TEMPLATE.search(refusal):
        yield from (Quirk(repair, _GUESS) for repair in _LIKELIEST if repair not in known)


def with_quirks(known: Quirks, more: Quirks) -> Quirks:
    """In the table's order. A repair that is in both applies wherever either of them does."""
    merged = {quirk.repair: quirk for quirk in known}
    for quirk in more:
        if quirk.traits and (before := merged.get(quirk.repair)):
            quirk = (
                quirk._replace(traits=(*before.traits, *quirk.traits)) if before.traits else before
            )
        merged[quirk.repair] = quirk
    return tuple(merged[repair] for repair in TABLE if repair in merged)


def remedy(refusal: str, body: Json, quirks: Quirks, allowed: Container[Repair]) -> Quirks | None:
    """The quirks that `body` was sent with, and one more that changes it and may get it past."""
    refused = mended(body, quirks, allowed)[0]
    for quirk in _suspects(refusal, refused, quirks):
        more = with_quirks(quirks, (quirk,))
        if more != quirks and mended(body, more, allowed)[0] != refused:
            return more
    return None


def proven(quirks: Quirks) -> Quirks:
    """What a request that was served has shown. Of the guesses, only the last surely helped."""
    guesses = [repair for repair in _LIKELIEST if Quirk(repair, _GUESS) in quirks]
    # Writing tools as text cures nearly anything, so its success says little.
    last = tuple(Quirk(repair) for repair in guesses[-1:] if repair is not Repair.TOOLS_AS_TEXT)
    learned = (quirk for quirk in quirks if quirk.repair not in guesses and not quirk.traits)
    lasting = (Quirk(q.repair) if q.details == _UNCHECKED_TOO else q for q in learned)
    return with_quirks(tuple(lasting), last)


def refused_prefill(refusal: str) -> Quirks:
    """The quirk of a server that says that it will not go on from an assistant's message."""
    row = TABLE[Repair.PREFILL]
    return (
        (Quirk(Repair.PREFILL, row.learn(refusal, {}, None)),)
        if row.refusal.search(refusal)
        else ()
    )
