"""The questions that are put to a model, and what each reply shows."""

import re
import secrets
from collections.abc import Awaitable, Callable

from proxy.chat.events import Usage
from proxy.chat.repairs.messages import said_by
from proxy.chat.repairs.traits import Trait
from proxy.config.repair_names import Repair
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object
from proxy.report_card import advice
from proxy.report_card.awkward_requests import AWKWARD
from proxy.report_card.findings import Check, Finding, ReportCard, Verdict
from proxy.report_card.subject import NoReply, ProbeReply, Subject, Unavailable
from proxy.report_card.thinking import Style, style_of

_QUESTION = [said_by("user", "What is the capital of France?")]
_ABOUT_THE_GATE = said_by("user", "Look up the code of the north gate, and tell me what it is.")
_CODE = "4721"
_CALL = {"name": "gate_code", "arguments": '{"gate": "north"}'}
_WITH_A_RESULT = [
    _ABOUT_THE_GATE,
    {
        **said_by("assistant", None),
        "tool_calls": [{"id": "call00001", "type": "function", "function": _CALL}],
    },
    {**said_by("tool", f"The code of the north gate is {_CODE}."), "tool_call_id": "call00001"},
]
# The question does not name these keys, so only a server that applies the schema gets them right.
_SCHEMA = {
    "type": "object",
    "properties": {"seat_of_government": {"type": "string"}, "stars": {"enum": [3]}},
    "required": ["seat_of_government", "stars"],
    "additionalProperties": False,
}
_LIMIT_WITH_THOUGHT = 512
_LIMIT = 160
_FILLER = "The river runs past the mill, under the bridge and down to the sea. " * 20
_STRAY_MARKER = re.compile(r"<[|｜][^<>\s]+[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]")
_LONGEST_QUOTE = 80
_REPAIRS_OF_TOOLS = {Repair.TOOLS_IN_PROMPT, Repair.TOOLS_AS_TEXT}  # Other rows report these.
_COVERED_ELSEWHERE = (Trait.TOOLS, Trait.CALLS, Trait.RESULTS)


def _tools(description: str = "Gives the code of a gate.") -> list[Json]:
    gate = {"type": "string", "description": "The gate's name."}
    parameters = {"type": "object", "properties": {"gate": gate}, "required": ["gate"]}
    function = {"name": _CALL["name"], "description": description, "parameters": parameters}
    return [{"type": "function", "function": function}]


def _quoted(text: str) -> str:
    text = " ".join(text.split())
    return f'"{text[:_LONGEST_QUOTE]}{"…" * (len(text) > _LONGEST_QUOTE)}"' if text else "nothing"


class Examiner:
    """Fills in one card. It keeps what the earlier checks found, since the later ones need it."""

    def __init__(self, subject: Subject, card: ReportCard) -> None:
        self._subject = subject
        self._card = card
        self._facts: Json = {}
        self._style = Style("")
        self._served = ""  # the first question's answer, as a client gets it
        self._goes_on_thinking = False

    @property
    def checks(self) -> dict[Check, Callable[[], Awaitable[Finding]]]:
        """Lists the checks in the order in which they must run. Each can raise NoReply."""
        return {
            Check.ANSWERS: self._answers,
            Check.THINKS: self._thinks,
            Check.STOPS_THINKING: self._stops_thinking,
            Check.SEES_TOOLS: self._sees_tools,
            Check.CALLS_TOOLS: self._calls_tools,
            Check.USES_RESULTS: self._uses_results,
            Check.KEEPS_TO_SCHEMA: self._keeps_to_schema,
            Check.REUSES_CACHE: self._reuses_cache,
            Check.READS_HISTORIES: self._reads_histories,
        }

    async def load(self) -> None:
        """This also has the template examined, and leaves the first question in the cache."""
        await self._subject.ask(_QUESTION, "raw, on", 1)
        facts = self._facts = await self._subject.facts()
        card = self._card
        card.engine = facts["engine"]
        card.template = facts["template"]
        card.window = facts["window"]
        card.cap = facts["cap"]
        card.reports_slots = facts["reports_slots"]

    @property
    def _template(self) -> Json:
        return as_object(self._card.template)

    def _lost(self, *traits: Trait) -> list[Json]:
        return [each for each in self._template.get("leaves_out", ()) if each["part"] in traits]

    def _advice_on(self, lost: list[Json], otherwise: str) -> str:
        needed = (repair for each in lost for repair in each["repairs"])
        barred = [
            each for each in dict.fromkeys(needed) if each not in self._facts["allowed_repairs"]
        ]
        return advice.allow(barred) if barred else otherwise

    async def _ask(self, messages: list[Json], **fields: object) -> ProbeReply:
        """It asks with thinking off, since that is many times quicker."""
        limit = _LIMIT_WITH_THOUGHT if self._goes_on_thinking else _LIMIT
        return await self._subject.ask(messages, "separate, off", limit, **fields)

    async def _ask_until(
        self, is_right: Callable[[ProbeReply], bool], messages: list[Json], **fields: object
    ) -> ProbeReply:
        """A model that fails with thinking off is given the chance to think."""
        sample = await self._ask(messages, **fields)
        if is_right(sample) or not self._style.place or self._goes_on_thinking:
            return sample
        return await self._subject.ask(messages, "separate, on", _LIMIT_WITH_THOUGHT, **fields)

    async def _answers(self) -> Finding:
        raw = await self._subject.ask(_QUESTION, "raw, on", _LIMIT_WITH_THOUGHT)
        if (tokens := Usage.read(raw.usage).completion) > 1:
            self._card.tokens_per_second = round(tokens / raw.seconds, 1)
        style = self._style = style_of(raw, is_opened=bool(self._template.get("opens_thought")))
        answer = self._served = style.answer
        if style.closer or not answer:
            served = await self._subject.ask(_QUESTION, "separate, on", _LIMIT_WITH_THOUGHT)
            answer = self._served = served.content
        if "paris" not in answer.lower():
            found = f"Asked for the capital of France, it said {_quoted(answer)}."
            return Finding(Verdict.FAILS, found, advice=advice.FILE_OR_TEMPLATE)
        if marker := _STRAY_MARKER.search(answer):
            found = f"Its answer holds the marker {marker[0]}."
            return Finding(Verdict.FAILS, found, advice=advice.OWN_TEMPLATE)
        if style.answer:
            return Finding(Verdict.OK, "It answers in `content`.")
        found = "Its reply was empty."
        if style.place and raw.finish == "length":
            found = f"It was still thinking after {tokens} tokens."
        elif style.place:
            found = "It stopped inside its thinking."
        return Finding(
            Verdict.REPAIRED, found, "It asks again for the answer.", advice.LESS_THOUGHT
        )

    async def _thinks(self) -> Finding:
        style = self._style
        if not style.place:
            return Finding(Verdict.NOT_APPLICABLE, "It answered with no thinking.")
        found = f"Its thinking is {style.place}."
        if not style.closer:
            return Finding(Verdict.OK, found)
        parser = advice.reasoning_parser(self._card.engine)
        if style.closer not in self._served:
            return Finding(
                Verdict.REPAIRED, found, "It splits the thinking from the answer.", parser
            )
        setting = f"Set `reasoning: {{{style.setting or 'markers: auto'}}}` on the model."
        return Finding(
            Verdict.FAILS, f"{found} Clients get it as part of the answer.", None, setting
        )

    async def _stops_thinking(self) -> Finding:
        if not self._style.place:
            return Finding(Verdict.NOT_APPLICABLE, "There is no thinking to switch off.")
        self._goes_on_thinking = True
        raw = await self._subject.ask(_QUESTION, "raw, off", _LIMIT_WITH_THOUGHT)
        is_opened = (
            self._template.get("opens_thought") and not self._template["has_thinking_switch"]
        )
        self._goes_on_thinking = bool(style_of(raw, is_opened=bool(is_opened)).place)
        if not self._goes_on_thinking:
            found = "Thinking can be switched off."
            if self._template.get("switch_changes_start"):
                found += " That changes the start of the prompt, so it is read again."
            return Finding(Verdict.OK, found)
        does = None
        if self._facts["continues_thoughts"]:
            does = "When the output limit cuts a thought, it closes that and gets the answer."
        found = "It thinks even when it is told not to."
        return Finding(Verdict.FAILS, found, does, advice.budget(self._card.engine))

    async def _sees_tools(self) -> Finding:
        """A longer description must make a longer prompt."""
        short, long = [
            await self._subject.ask([_ABOUT_THE_GATE], "separate, off", 1, tools=tools)
            for tools in (_tools(), _tools("Gives the code of a gate, which changes every week."))
        ]
        shorter, longer = (Usage.read(each.usage).prompt for each in (short, long))
        if not shorter:
            return Finding(Verdict.UNKNOWN, "The server does not say how long a prompt was.")
        if longer <= shorter:
            fix = self._advice_on(self._lost(Trait.TOOLS), advice.TEMPLATE_WITH_TOOLS)
            return Finding(Verdict.FAILS, "Tools are left out of its prompt.", advice=fix)
        if Repair.TOOLS_IN_PROMPT not in short.repairs:
            return Finding(Verdict.OK, "Tools are in its prompt.")
        found = "Its template or its server has no place for tools."
        does = "It describes them in the system prompt (`tools_in_prompt`)."
        return Finding(Verdict.REPAIRED, found, does, advice.tool_parser(self._card.engine, True))

    async def _calls_tools(self) -> Finding:
        def has_the_call(sample: ProbeReply) -> bool:
            calls = ((each.get("name"), str(each.get("arguments"))) for each in sample.calls)
            return any(name == _CALL["name"] and "north" in text.lower() for name, text in calls)

        if self._card.checks[Check.SEES_TOOLS].verdict is Verdict.FAILS:
            return Finding(Verdict.FAILS, "It cannot call tools that it does not see.")
        sample = await self._ask_until(has_the_call, [_ABOUT_THE_GATE], tools=_tools())
        parser = advice.tool_parser(self._card.engine)
        if not has_the_call(sample):
            wrote = jsonio.dumps(sample.calls[0]).decode() if sample.calls else sample.content
            is_unread = not sample.calls and _CALL["name"] in wrote and "{" in wrote
            fix = self._advice_on([{"repairs": [Repair.CALL_IN_TEXT]}], parser)
            found = f"Asked to look something up, it wrote {_quoted(wrote)}."
            return Finding(Verdict.FAILS, found, advice=fix if is_unread else advice.BETTER_MODEL)
        if Repair.CALL_IN_TEXT not in sample.repairs:
            return Finding(Verdict.OK, "It made the right call.")
        found = "It made the right call, which its server left as text."
        return Finding(Verdict.REPAIRED, found, "It reads the call back (`call_in_text`).", parser)

    async def _uses_results(self) -> Finding:
        def uses_it(sample: ProbeReply) -> bool:
            return _CODE in sample.content and not sample.calls

        sample = await self._ask_until(uses_it, _WITH_A_RESULT, tools=_tools())
        lost = self._lost(Trait.CALLS, Trait.RESULTS)
        cause = lost and f"Its template leaves out {advice.listed(lost)}."
        is_lost = not all(each["is_repaired"] for each in lost)
        if is_lost or not uses_it(sample):
            found = f"Given a result, it wrote {_quoted(sample.content)}."
            found = "Given a result, it called a tool again." if sample.calls else found
            if is_lost:
                fix = self._advice_on(lost, advice.TEMPLATE_WITH_TOOLS)
                return Finding(Verdict.FAILS, f"{cause} {found}", advice=fix)
            fix = advice.BETTER_MODEL if self._template else advice.TEMPLATE_OR_MODEL
            return Finding(Verdict.FAILS, found, advice=fix)
        made = [r for r in (Repair.TOOLS_AS_TEXT, Repair.TOOLS_IN_PROMPT) if r in sample.repairs]
        if not (made and (cause or Repair.TOOLS_AS_TEXT in made)):
            return Finding(Verdict.OK, "It answered from the result.")
        does = f"It writes them as text (`{made[0]}`), and the model then answered from the result."
        return Finding(Verdict.REPAIRED, cause or "Its template refuses earlier calls.", does)

    async def _keeps_to_schema(self) -> Finding:
        wanted = {"type": "json_schema", "json_schema": {"name": "capital", "schema": _SCHEMA}}
        sample = await self._ask(_QUESTION, response_format=wanted)
        value = jsonio.object_or_none(sample.content) or {}
        if not value and sample.finish == "length" and sample.content.lstrip()[:1] in ("", "{"):
            return Finding(Verdict.UNKNOWN, "The output limit came before the end of its answer.")
        if len(value) != 2 or value.get("stars") != 3 or "seat_of_government" not in value:
            found = f"Given a schema, it wrote {_quoted(sample.content)}."
            return Finding(Verdict.FAILS, found, advice=advice.SERVER_WITH_SCHEMAS)
        if Repair.JSON_FORMAT not in sample.repairs:
            return Finding(Verdict.OK, "Its answer matched the schema.")
        does = "It sends the schema as the server takes it (`json_format`)."
        return Finding(Verdict.REPAIRED, "Its server refuses `json_schema`.", does)

    async def _reuses_cache(self) -> Finding:
        """A conversation's second turn should not read the first again."""
        opening = [said_by("user", f"Note {secrets.token_hex(4)}: {_FILLER}Say yes.")]
        first = await self._subject.ask(opening, "raw, off", 1)
        longer = [*opening, said_by("assistant", "Yes."), said_by("user", "Again.")]
        second = await self._subject.ask(longer, "raw, off", 1)
        known = Usage.read(first.usage).prompt
        usage = Usage.read(second.usage)
        if "cached_tokens" not in as_object(second.usage.get("prompt_tokens_details")):
            found = (
                "The server does not say what it had cached. "
                f"A first turn took {first.seconds:.2f} s, and the next {second.seconds:.2f} s."
            )
            return Finding(Verdict.UNKNOWN, found, advice=advice.cache_report(self._card.engine))
        found = f"A second turn found {usage.cached} of the first one's {known} tokens cached."
        if 2 * usage.cached >= known:
            return Finding(Verdict.OK, found)
        return Finding(Verdict.FAILS, found, advice=advice.cache(self._card.engine))

    async def _reads_histories(self) -> Finding:
        repairs = set[str]()
        mended = []
        refusals = []
        for name, fields in AWKWARD.items():
            others = {key: value for key, value in fields.items() if key != "messages"}
            try:
                sample = await self._subject.ask(fields["messages"], "raw", 1, **others)
                if made := set(sample.repairs) - _REPAIRS_OF_TOOLS:
                    repairs |= made
                    mended.append(name)
            except Unavailable:
                raise
            except NoReply as error:
                refusals.append(f"It refuses {name}: {str(error).rstrip('.')}.")
        lost = self._lost(*(trait for trait in Trait if trait not in _COVERED_ELSEWHERE))
        if refusals or not all(each["is_repaired"] for each in lost):
            unmended = [each for each in lost if not each["is_repaired"]]
            cause = [f"Its template leaves out {advice.listed(unmended)}."] if unmended else []
            is_limited = len(self._facts["allowed_repairs"]) < len(Repair)
            fix = self._advice_on(
                unmended, advice.ALL_REPAIRS if is_limited else advice.OWN_TEMPLATE
            )
            return Finding(Verdict.FAILS, " ".join([*cause, *refusals]), advice=fix)
        repairs |= {repair for each in lost for repair in each["repairs"]}
        if not repairs:
            seen = (
                "whole" if self._template else "with no refusal; its template could not be examined"
            )
            return Finding(Verdict.OK, f"It takes the histories that agents send {seen}.")
        found = f"It cannot take these as they come: {'; '.join(mended)}."
        found = f"Its template leaves out {advice.listed(lost)}." if lost else found
        names = ", ".join(f"`{each}`" for each in Repair if each in repairs)
        return Finding(Verdict.REPAIRED, found, f"It mends such requests ({names}).")
