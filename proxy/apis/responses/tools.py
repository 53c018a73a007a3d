"""The tools of a Responses request, which items in its history can add to and take from."""

from dataclasses import dataclass

from proxy.apis.chat_request import ChatRequest
from proxy.apis.fields import Fields
from proxy.core.jsonio import Json

# A custom tool takes plain text, so the model sees it as a function with this one parameter.
CUSTOM_INPUT = "input"
SEARCH = "tool_search"
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {
        CUSTOM_INPUT: {"type": "string", "description": "The tool's input, as plain text."}
    },
    "required": [CUSTOM_INPUT],
}
# A namespace stands for each of its tools, so a small request could otherwise ask for a lot.
_MOST_EXPANDED = 16 << 20
_CHARACTERS_OF_A_MENTION = 100
_ABOUT_SEARCH = "Finds more tools, which you can then call."
_SEARCH_PARAMETERS = {
    "type": "object",
    "properties": {"query": {"type": "string"}},
    "required": ["query"],
}


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool as the client declared it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or `custom`, or `tool_search`


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class ResponsesTools:
    def __init__(self, chat: ChatRequest) -> None:
        self._chat = chat
        self.declared: dict[str, Tool] = {}  # by the name that the model sees
        self._by_own_name: dict[str, set[str]] = {}  # of a tool or a namespace
        self._expanded = 0

    def _count(self, characters: int, source: Fields) -> None:
        self._expanded += characters
        if self._expanded > _MOST_EXPANDED:
            raise source.complaint("name", "stands for too many tools; use smaller namespaces")

    def declare(self, tool: Fields, within: Fields | None = None, *, is_new: bool) -> list[str]:
        """Returns the names that the model sees. Unless it `is_new`, it may replace another."""
        kind = tool.required("type", str)
        if kind == "namespace" and within is None:
            members = tool.each("tools")
            return [name for each in members for name in self.declare(each, tool, is_new=is_new)]
        if kind == SEARCH and tool.optional("execution", str) != "client":
            return []  # The model is shown every tool, so there is nothing for a server to find.
        if kind not in ("function", "custom", SEARCH):
            self._chat.lacks_tool(kind)
            return []
        name = SEARCH if kind == SEARCH else tool.required("name", str)
        namespace = within.required("name", str) if within else None
        flat = flat_name(name, namespace)
        if is_new and flat in self.declared:
            raise tool.complaint("name", "is the name of another tool too")
        self.declared[flat] = Tool(name, namespace, kind)
        for each in filter(None, (name, namespace)):
            self._by_own_name.setdefault(each, set()).add(flat)
        self._describe(flat, kind, tool, within)
        return [flat]

    def _describe(self, flat: str, kind: str, tool: Fields, within: Fields | None) -> None:
        descriptions = (each.optional("description", str) for each in (within, tool) if each)
        about = "\n\n".join(filter(None, descriptions))
        if within:
            self._count(len(flat) + len(about), within)
        if kind == "custom":
            if grammar := tool.section("format").optional("definition", str):
                about = f"{about}\n\nThe input must follow this grammar:\n{grammar}".lstrip()
            self._chat.add_tool(flat, about, _CUSTOM_PARAMETERS)
            return
        parameters = tool.optional("parameters", dict)
        if kind == SEARCH:
            about = about or _ABOUT_SEARCH
            parameters = parameters or _SEARCH_PARAMETERS
        self._chat.add_tool(flat, about, parameters, tool.optional("strict", bool))

    def update(self, change: Fields) -> None:
        if "replace" in change.values:
            self._chat.switch_off_all_tools()
        for reference in change.each("remove"):
            self._chat.switch_tools(self._named_by(reference), on=False)
        for entry in (*change.each("replace"), *change.each("add")):
            if "reference" in entry.values:
                self._chat.switch_tools(self._named_by(entry.section("reference")), on=True)
            else:
                self.declare(entry.section("definition"), is_new=False)

    def _named_by(self, reference: Fields) -> set[str]:
        kind = reference.optional("type", str)
        namespace = reference.optional("namespace", str)
        name = SEARCH if kind == SEARCH else reference.optional("name", str) or ""
        if namespace:
            return {flat} if (flat := flat_name(name, namespace)) in self.declared else set()
        names = self._by_own_name.get(name, set())
        self._count(len(names) * _CHARACTERS_OF_A_MENTION, reference)
        return names

    def as_fields(self, request: Fields) -> Json:
        mode = "auto"
        only = None
        if isinstance(request.values.get("tool_choice"), str):
            mode = request.one_of("tool_choice", "auto", "none", "required")
        elif (choice := request.section("tool_choice")).values:
            if choice.required("type", str) == "allowed_tools":
                mode = choice.one_of("mode", "auto", "required")
                only = set[str]().union(*map(self._named_by, choice.each("tools")))
            elif only := self._named_by(choice):
                mode = "required"
            else:
                problem = "must name one of the function or custom tools"
                raise request.complaint("tool_choice", problem)
        parallel = request.optional("parallel_tool_calls", bool) is not False
        return self._chat.tool_fields(mode, only, parallel)
