"""The keys of routes.yaml that belong to a model, each with its default and its meaning."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PlainValidator,
)

from proxy.config.capabilities import PUBLISHED
from proxy.config.marker_families import FAMILIES, Markers
from proxy.config.repair_names import ALL_REPAIRS, Repair
from proxy.config.section import Section
from proxy.config.values import (
    Names,
    OneOrMore,
    Parameters,
    Size,
    Tokens,
    TokensOrTime,
    did_you_mean,
    one_of,
)

Mode = Literal["separate", "hide", "inline", "content", "raw"]
Strategy = Literal["balanced", "ordered", "free_vram"]
MODES = ("separate", "hide", "inline", "content", "raw")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _markers(value: object) -> tuple[Markers, ...]:
    if isinstance(value, list):
        if len(value) != 2 or not all(isinstance(m, str) and m.strip() for m in value):
            raise ValueError('give two markers in quotes, like ["<think>", "</think>"]')
        return (Markers((value[0].strip(),), (value[1].strip(),)),)
    name = str(value).lower().replace("_", "-")
    if name not in FAMILIES:
        raise ValueError(f"`{value}` is not a family of markers; {did_you_mean(name, FAMILIES)}")
    return FAMILIES[name]


EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class ReasoningSettings(Section):
    mode: Annotated[Mode, one_of(*MODES)] = "separate"
    """The client gets the thinking as `separate`, `hide`, `inline`, `content` or `raw`."""
    field: Annotated[str, one_of("reasoning_content", "reasoning")] = "reasoning_content"
    """The thinking goes in this field, which can also be `reasoning`."""
    on_empty: Annotated[Literal["auto", "promote", "keep"], one_of("auto", "promote", "keep")] = (
        "auto"
    )
    """A reply with no answer is rescued with `auto` or `promote`, or left with `keep`."""
    thinking: Annotated[
        Literal["auto", "off"],
        one_of("auto", "off", no="off", false="off", on="auto", yes="auto", true="auto"),
    ] = "auto"
    """With `off`, the engine is told not to think."""
    budget: TokensOrTime | None = None
    """The model may think for this many tokens, or for a time such as `20s`."""
    efforts: dict[Annotated[str, one_of(*EFFORTS)], TokensOrTime] = Field(default_factory=dict)
    """This gives each level of effort a budget, as in `{low: 500, high: 30s}`."""
    markers: Annotated[
        tuple[Markers, ...], PlainValidator(_markers, json_schema_input_type=str | list[str])
    ] = FAMILIES["auto"]
    """These tags surround the thinking. Give a family, an `[open, close]` pair, or `none`."""
    opened: bool | None = None
    """This says whether the template writes the opening tag. Without it, Turnout finds out."""
    history: Annotated[Literal["keep", "drop", "inline"], one_of("keep", "drop", "inline")] = "keep"
    """Earlier turns' thinking is sent as it is with `keep`, left out with `drop`, or put in their
    text with `inline`."""

    @classmethod
    def expand_short_form(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        switches = ("off", "no", "false", "on", "yes", "true", "auto")
        words = (word.strip() for word in value.split(","))
        return {"thinking" if word.lower() in switches else "mode": word for word in words}


class ContextSettings(Section):
    short_key = "limit"

    limit: Tokens | None = None
    """A prompt and its reply may have this many tokens, even if the window is longer."""
    overflow: Annotated[Literal["reject", "truncate"], one_of("reject", "truncate")] = "reject"
    """A prompt that is too long is refused. With `truncate`, it loses its oldest turns."""
    max_output: Tokens | None = None
    """No reply may be longer than this."""
    min_output: Tokens = 256
    """A prompt must leave this much room for the reply."""
    tokenizer: str | None = None
    """For an engine that cannot count, this is a `tokenizer.json` or a name on the Hugging Face
    hub. It needs the extra `tokenizers`."""
    image_tokens: Tokens = 1024
    """Each image is taken to cost this many tokens."""
    audio_tokens: Tokens = 1024
    """Each recording is taken to cost this many tokens."""


class ModelBackend(Section):
    short_key = "backend"

    backend: str
    """This is the backend's name."""
    model: str | None = None
    """The backend knows the model by this name. It is not needed if it lists only one."""
    context: Tokens | None = None
    """This is that backend's window for this model."""
    vram: Size | None = None
    """A backend that loads models by itself needs this much memory for this one."""


def _repair(written: object) -> Repair:
    name = str(written).strip().lower().replace("-", "_")
    if name not in ALL_REPAIRS:
        hint = did_you_mean(name, ["true", "false", *Repair])
        raise ValueError(f"`{name}` is not a repair; {hint}")
    return Repair(name)


def _repairs(value: object) -> frozenset[Repair]:
    if str(value).lower() in _SWITCHES:
        return ALL_REPAIRS if _SWITCHES[str(value).lower()] else frozenset()
    if isinstance(value, dict):
        if any(str(each).lower() not in _SWITCHES for each in value.values()):
            raise ValueError("each repair takes true or false, as in {invalid_call: false}")
        is_on = {_repair(name): _SWITCHES[str(each).lower()] for name, each in value.items()}
        return frozenset(each for each in ALL_REPAIRS if is_on.get(each, True))
    return frozenset(map(_repair, value if isinstance(value, list) else str(value).split(",")))


_Published = Annotated[str, one_of(*PUBLISHED, insert="infill", embeddings="embedding")]


class ModelDefaults(Section):
    strategy: Annotated[Strategy, one_of("balanced", "ordered", "free_vram")] = "balanced"
    """A backend is picked by `balanced`, `ordered` or `free_vram`."""
    affinity: bool = True
    """With `false`, routing ignores where a prompt is cached."""
    resume: bool | None = None
    """A stream that breaks goes on from another backend, unless this is `false`."""
    read_ahead: bool = True
    """An idle engine reads a conversation as its next turn will send it."""
    steady_prompt: bool = False
    """The lines of a system prompt that vary move to the first user message."""
    repair: Annotated[
        frozenset[Repair],
        PlainValidator(
            _repairs, json_schema_input_type=bool | tuple[Repair, ...] | dict[Repair, bool]
        ),
    ] = ALL_REPAIRS
    """This can be `false`, a list of the repairs that are allowed, or a map such as `{invalid_call:
    false}`."""
    loops: Annotated[Literal["stop", "keep"], one_of("stop", "keep")] = "stop"
    """With `keep`, a stream may repeat itself for ever."""
    capabilities: Annotated[tuple[_Published, ...], OneOrMore] | None = None
    """This replaces what the engines report. It lists any of `tools`, `vision`, `audio`,
    `thinking`, `embedding` and `infill`."""
    defaults: Parameters = Field(default_factory=dict)
    """These request parameters are used when the request does not have them."""
    overrides: Parameters = Field(default_factory=dict)
    """These request parameters always win. A value of `null` removes one."""
    context: ContextSettings = ContextSettings()
    """This limits requests, and does not change how a server is started."""
    reasoning: ReasoningSettings = ReasoningSettings()
    """This says what happens to the model's thinking."""


class ModelSettings(ModelDefaults):
    short_key = "backends"

    backends: Annotated[tuple[ModelBackend, ...], OneOrMore] = ()
    """These backends serve it. Without it, those that list this name do."""
    aliases: Names = ()
    """Clients can use these names too. `*` stands for any text, as in `claude-*`."""
    fallback: Names = ()
    """These other entries of `models` answer when none of its backends can."""
