"""Finding out what a template does, by having it render specimens. The caller does the I/O."""

from collections.abc import Iterator
from itertools import product
from typing import Protocol

from proxy.chat.calls.as_text import syntax_of
from proxy.chat.calls.calls_in_text import first_calls_in
from proxy.chat.history import REASONING_FIELDS
from proxy.chat.repairs.table import Details, Quirk, Quirks, mended, remedy, with_quirks
from proxy.chat.repairs.traits import Trait
from proxy.chat.templates.facts import Situation, Template, ThoughtFrame
from proxy.chat.templates.specimens import (
    SPECIMENS,
    TOOL_NAME,
    assistant,
    calling,
    chat,
    result,
    user,
    with_tools,
    words_in,
)
from proxy.config.repair_names import ALL_REPAIRS
from proxy.core.jsonio import Json

_MOST_REMEDIES = 6
_LENGTH_OF_AN_ENDING = 64
_QUESTION = "zq1x"
_THOUGHT = "zq2x"
_EARLIER_THOUGHT = "zq3x"


class Refused(Exception):
    """The engine or its template would not render a request. The message is theirs."""


class Renderer(Protocol):
    """One model's template, as its engine applies it. Each method can raise Refused."""

    async def prompt(self, body: Json, thinking: bool | None = None) -> str: ...

    async def at_effort(self, body: Json, level: str) -> str: ...

    async def continued(self, body: Json, thought: str) -> str | None:
        """The prompt that goes on after this closed thought, if the engine can make one."""


async def examine(renderer: Renderer) -> Template:
    """Raises Refused if not even a plain question is rendered."""
    question = chat(user(_QUESTION))
    usual = await renderer.prompt(question)
    if _QUESTION not in usual:
        raise Refused("its rendering of a question lacks the question")
    left_out, incurable, quirks = await _losses(renderer)
    prompts = await _prompts_by_situation(renderer, quirks)
    on = prompts[Situation(True)]
    off = prompts[Situation(False)]
    thoughts = await _accepted(renderer, _with_thoughts(), quirks)
    frame = await _frame(renderer, question, usual)
    reads_effort = await _reads_effort(renderer, question)
    await renderer.prompt(question)  # A server that has begun to refuse everything shows nothing.
    return Template(
        is_examined=True,
        left_out=left_out,
        incurable=incurable,
        quirks=quirks,
        keeps_reasoning=_THOUGHT in thoughts,
        keeps_earlier_reasoning=_EARLIER_THOUGHT in thoughts,
        endings={each: text.rstrip()[-_LENGTH_OF_AN_ENDING:] for each, text in prompts.items()},
        has_switch=bool(off) and off != (on or usual),
        reads_effort=reads_effort,
        switch_changes_start=bool(off) and _start(off) != _start(on or usual),
        frame=frame,
    )


def _start(prompt: str) -> str:
    return prompt.partition(_QUESTION)[0]


async def _accepted(
    renderer: Renderer, body: Json, quirks: Quirks, thinking: bool | None = None
) -> str:
    """The prompt after any refusals are mended, as a request's would be. Empty if none comes."""
    for _ in range(_MOST_REMEDIES):
        try:
            return await renderer.prompt(mended(body, quirks, ALL_REPAIRS)[0], thinking)
        except Refused as refusal:
            if (more := remedy(str(refusal), body, quirks, ALL_REPAIRS)) is None:
                break
            quirks = more
    return ""


async def _is_lost(renderer: Renderer, trait: Trait, quirks: Quirks, *, refused: bool) -> bool:
    """`refused` is the answer for a specimen that no repair gets accepted."""
    for body in SPECIMENS[trait].bodies:
        prompt = await _accepted(renderer, body, quirks)
        if not all(word in prompt for word in words_in(body)) and (prompt or refused):
            return True
    return False


async def _losses(renderer: Renderer) -> tuple[tuple[Trait, ...], tuple[Trait, ...], Quirks]:
    left_out = []
    incurable = []
    quirks: Quirks = ()
    for trait in SPECIMENS:
        if not await _is_lost(renderer, trait, quirks, refused=False):
            continue
        left_out.append(trait)
        for cure in _cures(trait, await _details_for(renderer, trait, quirks)):
            if not await _is_lost(
                renderer, trait, tried := with_quirks(quirks, cure), refused=True
            ):
                quirks = tried
                break
        else:
            incurable.append(trait)
    return tuple(left_out), tuple(incurable), quirks


async def _details_for(renderer: Renderer, trait: Trait, quirks: Quirks) -> Details:
    """With these, a cure keeps to the model's own way of writing calls, or knows what to remove."""
    if trait is Trait.CALLS:
        # A model that cannot tell a result from a user's words calls again, so those get tags.
        asked = (user(), assistant())
        as_result = await _accepted(renderer, chat(*asked, result(_QUESTION)), quirks)
        if as_result == await _accepted(renderer, chat(*asked, user(_QUESTION)), quirks):
            return ()
        return (syntax_of(await _accepted(renderer, with_tools(user()), quirks)),)
    if trait is Trait.TOOLS:
        body = with_tools(user(_QUESTION), calling("…"), result(_THOUGHT))
        turns = (await _accepted(renderer, body, quirks)).partition(_QUESTION)[2]
        example = first_calls_in(turns, {TOOL_NAME: {}})
        return (example,) if example and _THOUGHT in turns else ()
    return REASONING_FIELDS if trait is Trait.TEXT_BESIDE_THOUGHT else ()


def _cures(trait: Trait, best_details: Details) -> Iterator[Quirks]:
    for repairs, details in product(SPECIMENS[trait].cures, dict.fromkeys((best_details, ()))):
        yield tuple(Quirk(repair, details, (trait,)) for repair in repairs)


async def _prompts_by_situation(renderer: Renderer, quirks: Quirks) -> dict[Situation, str]:
    bodies = (chat(user(_QUESTION)), with_tools(user(_QUESTION), calling("a"), result()))
    return {
        Situation(thinking, after): await _accepted(renderer, bodies[after], quirks, thinking)
        for thinking, after in product((None, True, False), (False, True))
    }


def _with_thoughts() -> Json:
    return with_tools(
        user(),
        assistant() | {"reasoning_content": _EARLIER_THOUGHT},
        user(),
        calling("a", reasoning_content=_THOUGHT),
        result(),
    )


async def _reads_effort(renderer: Renderer, question: Json) -> bool:
    try:
        low, high = [await renderer.at_effort(question, level) for level in ("low", "high")]
    except Refused:
        return False
    return low != high


async def _frame(renderer: Renderer, question: Json, usual: str) -> ThoughtFrame | None:
    try:
        continued = await renderer.continued(question, _THOUGHT)
    except Refused:
        return None
    before, thought, after = (continued or "").partition(_THOUGHT)
    if not thought or not after.strip():  # It leaves the thought out, or does not close it.
        return None
    lost_opening = usual.removeprefix(before) if usual.startswith(before) else ""
    return ThoughtFrame(lost_opening, ends_the_line=after.startswith("\n"))
