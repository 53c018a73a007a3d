"""Small requests that show what a template leaves out, and the repairs that may bring it back.

Each text that is looked for is a word of the form `zq1x`, which no template holds or changes.
"""

import re
from typing import NamedTuple

from proxy.chat.repairs.messages import said_by, text_part
from proxy.chat.repairs.traits import Trait
from proxy.config.repair_names import Repair
from proxy.core import jsonio
from proxy.core.jsonio import Json

_WORD = re.compile(r"zq\d+x")
TOOL_NAME = "look_up"


def words_in(body: Json) -> set[str]:
    return set(_WORD.findall(jsonio.dumps(body).decode()))


def _tools() -> list[Json]:
    properties = {"query": {"type": "string", "description": "What to look for."}}
    parameters = {"type": "object", "properties": properties, "required": ["query"]}
    function = {"name": TOOL_NAME, "description": "zq0x", "parameters": parameters}
    return [{"type": "function", "function": function}]


def calling(*queries: str, text: object = None, first: int = 0, **fields: str) -> Json:
    calls = [
        {
            "id": f"call{number:05}",  # Mistral takes only ids of nine letters and digits.
            "type": "function",
            "function": {"name": TOOL_NAME, "arguments": f'{{"query": "{query}"}}'},
        }
        for number, query in enumerate(queries, first)
    ]
    return {**said_by("assistant", text), "tool_calls": calls, **fields}


def result(content: object = "Found.", number: int = 0) -> Json:
    return {**said_by("tool", content), "tool_call_id": f"call{number:05}"}


def chat(*messages: Json) -> Json:
    return {"messages": list(messages)}


def with_tools(*messages: Json) -> Json:
    return {**chat(*messages), "tools": _tools()}


def user(content: object = "Hello.") -> Json:
    return said_by("user", content)


def assistant(content: object = "Yes.") -> Json:
    return said_by("assistant", content)


def _system(content: object) -> Json:
    return said_by("system", content)


def _parts(*texts: str) -> list[Json]:
    return list(map(text_part, texts))


class Specimen(NamedTuple):
    bodies: tuple[Json, ...]
    cures: tuple[tuple[Repair, ...], ...]  # the mildest first


def _specimen(*bodies: Json, cure: Repair | tuple[Repair, ...], as_text: bool = False) -> Specimen:
    cures = (cure if isinstance(cure, tuple) else (cure,),)
    return Specimen(bodies, (*cures, (Repair.TOOLS_AS_TEXT,)) if as_text else cures)


_ONE_SYSTEM = (Repair.DEVELOPER_ROLE, Repair.LATE_SYSTEM)
_SYSTEM_AS_USER = (Repair.DEVELOPER_ROLE, Repair.SYSTEM_AS_USER)
_RESULT_AS_TEXT = (Repair.MISPLACED_IMAGES, Repair.TEXT_PARTS)
_TWO_PARTS = _parts("zq1x", "zq2x")
_TWO_ROUNDS = (
    *(user(), calling("zq1x"), result(), assistant()),
    *(user(), calling("zq2x", first=1), result(number=1)),
    *(calling("zq3x", text="", first=2), result(number=2)),
)
_TWO_RESULTS = (
    *(user(), calling("a"), result("zq1x"), assistant()),
    *(user(), calling("b", first=1), result("zq2x", 1)),
)

# The later ones hold the earlier traits too, so they are tried with those cures in place.
SPECIMENS: dict[Trait, Specimen] = {
    Trait.SYSTEM: _specimen(
        chat(_system("zq1x"), user(), assistant(), user()), cure=_SYSTEM_AS_USER
    ),
    Trait.TOOLS: _specimen(with_tools(user()), cure=Repair.TOOLS_IN_PROMPT),
    Trait.SYSTEM_BESIDE_TOOLS: _specimen(with_tools(_system("zq1x"), user()), cure=_SYSTEM_AS_USER),
    Trait.CALLS: _specimen(chat(*_TWO_ROUNDS), with_tools(*_TWO_ROUNDS), cure=Repair.TOOLS_AS_TEXT),
    Trait.RESULTS: _specimen(chat(*_TWO_RESULTS), cure=Repair.TOOLS_AS_TEXT),
    Trait.SYSTEM_BEFORE_A_RESULT: _specimen(
        with_tools(_system("zq1x"), user(), calling("a"), result()), cure=_SYSTEM_AS_USER
    ),
    Trait.DEVELOPER: _specimen(
        chat(said_by("developer", "zq1x"), user()), cure=Repair.DEVELOPER_ROLE
    ),
    Trait.SECOND_SYSTEM: _specimen(
        chat(_system("zq1x"), _system("zq2x"), said_by("developer", "zq3x"), user()),
        cure=_ONE_SYSTEM,
    ),
    Trait.LATE_SYSTEM: _specimen(
        chat(user(), assistant(), _system("zq1x"), user()), cure=_ONE_SYSTEM
    ),
    Trait.LATE_SECOND_SYSTEM: _specimen(
        chat(_system("zq1x"), user(), assistant(), _system("zq2x"), user(), _system("zq3x")),
        cure=_ONE_SYSTEM,
    ),
    Trait.ONLY_SYSTEM: _specimen(
        chat(_system("zq1x")),
        with_tools(_system("zq1x")),
        cure=Repair.NO_USER_TURN,
    ),
    Trait.OTHER_ROLE: _specimen(
        chat(user(), assistant(), said_by("function", "zq1x")), cure=Repair.UNKNOWN_ROLE
    ),
    Trait.REPEATED_ROLE: _specimen(
        chat(user("zq1x"), user("zq2x"), assistant("zq3x"), assistant("zq4x"), user()),
        cure=Repair.ALTERNATION,
    ),
    Trait.ASSISTANT_FIRST: _specimen(chat(assistant("zq1x"), user()), cure=Repair.ALTERNATION),
    Trait.CALL_FIRST: _specimen(
        with_tools(_system("zq1x"), calling("zq2x"), result("zq3x")),
        with_tools(calling("zq1x"), result("zq2x")),
        cure=Repair.ALTERNATION,
    ),
    Trait.PARTS: _specimen(
        with_tools(
            _system(_parts("zq1x")), user(), assistant(_parts("zq2x")), user(_parts("zq3x"))
        ),
        cure=Repair.TEXT_PARTS,
    ),
    Trait.SEVERAL_SYSTEM_PARTS: _specimen(
        chat(_system(_TWO_PARTS), user()), cure=Repair.TEXT_PARTS
    ),
    Trait.SEVERAL_USER_PARTS: _specimen(chat(user(_TWO_PARTS)), cure=Repair.TEXT_PARTS),
    Trait.USER_PARTS_BESIDE_TOOLS: _specimen(with_tools(user(_TWO_PARTS)), cure=Repair.TEXT_PARTS),
    Trait.SEVERAL_ASSISTANT_PARTS: _specimen(
        chat(user(), assistant(_TWO_PARTS), user()), cure=Repair.TEXT_PARTS
    ),
    Trait.RESULT_IN_PARTS: _specimen(
        with_tools(user(), calling("a"), result(_parts("zq1x"))), cure=_RESULT_AS_TEXT
    ),
    Trait.SEVERAL_RESULT_PARTS: _specimen(
        with_tools(user(), calling("a"), result(_TWO_PARTS)), cure=_RESULT_AS_TEXT
    ),
    Trait.TEXT_BESIDE_THOUGHT: _specimen(
        chat(user(), assistant("zq1x") | {"reasoning_content": "Hm."}, user()),
        cure=Repair.EXTRA_FIELDS,
    ),
    Trait.PARALLEL_CALLS: _specimen(
        with_tools(user(), calling("zq1x", "zq2x"), result("zq3x"), result("zq4x", 1)),
        cure=Repair.PARALLEL_CALLS,
        as_text=True,
    ),
    Trait.TEXT_BESIDE_CALLS: _specimen(
        with_tools(user(), calling("zq1x", text="zq2x"), result()), cure=Repair.TEXT_BESIDE_CALLS
    ),
    Trait.EARLIER_TEXT_BESIDE_CALLS: _specimen(
        with_tools(user(), calling("zq1x", text="zq2x"), result(), assistant(), user()),
        cure=Repair.TEXT_BESIDE_CALLS,
    ),
    Trait.TEXT_AND_THOUGHT_BESIDE_CALLS: _specimen(
        with_tools(user(), calling("zq1x", text="zq2x", reasoning_content="Hm."), result()),
        cure=Repair.TEXT_BESIDE_CALLS,
    ),
    Trait.PARTS_BESIDE_CALLS: _specimen(
        with_tools(user(), calling("zq1x", text=_parts("zq2x")), result()), cure=Repair.TEXT_PARTS
    ),
    Trait.ORPHAN_RESULTS: _specimen(
        with_tools(user(), assistant(), result("zq1x"), user()),
        with_tools(result("zq1x")),
        cure=Repair.ORPHAN_RESULTS,
    ),
    Trait.REPEATED_CALL_IDS: _specimen(
        with_tools(
            user(),
            calling("a", "b"),
            result(),
            result(number=1),
            calling("zq1x", first=1),
            result("zq2x", 1),
        ),
        with_tools(user(), assistant(), result("zq1x"), calling("zq2x"), result("zq3x")),
        cure=(Repair.INCOMPLETE_CALLS, Repair.ORPHAN_RESULTS),
    ),
    Trait.UNANSWERED_CALLS: _specimen(
        with_tools(user(), calling("zq1x"), user("zq2x")), cure=Repair.MISSING_RESULTS, as_text=True
    ),
}
