"""Every key of routes.yaml, with its default."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PlainValidator,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from proxy.config import card_ids
from proxy.config.capabilities import PUBLISHED
from proxy.config.commands import Command
from proxy.config.keys import Key, Keys
from proxy.config.marker_families import FAMILIES, Markers
from proxy.config.quota import Quotas
from proxy.config.repair_names import ALL_REPAIRS, Repair
from proxy.config.section import Section
from proxy.config.values import (
    Address,
    Duration,
    DurationOrOff,
    FolderOrOff,
    KeyPath,
    Listen,
    Mac,
    Moment,
    Names,
    OneOrMore,
    PacketAddress,
    Parameters,
    Secret,
    ServerRoot,
    Size,
    SizeOrAuto,
    Tokens,
    TokensOrTime,
    Url,
    ValkeyUrl,
    WebOrigin,
    did_you_mean,
    one_of,
)

Mode = Literal["separate", "hide", "inline", "content", "raw"]
Strategy = Literal["balanced", "ordered", "free_vram"]
MODES = ("separate", "hide", "inline", "content", "raw")
ANONYMOUS = "anonymous"
PLAYGROUND = "(playground)"  # The page's playground has this name as a client.
LAUNCHED = "(launch)"  # So is an agent named that `turnout launch` has borrowed a key for.
DEFAULT_MARGIN = 1 << 30
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _card_id(value: object, kind: str, example: str) -> str:
    text = str(value)
    canonical = card_ids.canonical_pci(text) if kind == "pci" else card_ids.canonical_uuid(text)
    if canonical is None and card_ids.is_index(text):
        raise ValueError(f"`{text}` {card_ids.INDEX_REFUSAL}")
    if card_ids.is_mig_instance(text):
        raise ValueError(f"`{text}` {card_ids.MIG_REFUSAL}")
    if canonical is None:
        raise ValueError(f"`{text}` does not look like {example}; `turnout gpus` lists the cards")
    return canonical


Pci = Annotated[str, BeforeValidator(lambda value: _card_id(value, "pci", "04:00.0"))]
Uuid = Annotated[str, BeforeValidator(lambda value: _card_id(value, "uuid", "GPU-1a2b3c4d…"))]


class ComfyUiSettings(Section):
    short_key = "url"

    url: Url
    free_after: Duration | None = None
    comes_first: bool = False


class Switchable(Section):
    enabled: bool = True
    disabled_until: Moment | None = None


class GpuSettings(Switchable):
    uuid: Uuid | None = None
    pci: Pci | None = None
    exporter: Url | None = None
    reserve: Size = 0
    margin: Size = DEFAULT_MARGIN
    comfyui: ComfyUiSettings | None = None
    unified: bool | None = None

    @classmethod
    def expand_short_form(cls, value: Any) -> Any:
        return {"pci" if card_ids.canonical_pci(str(value)) else "uuid": value}

    def is_at(self, address: "GpuSettings") -> bool:
        same = self.pci == address.pci if address.pci else self.uuid == address.uuid
        return same and self.exporter is None

    @model_validator(mode="before")
    @classmethod
    def _refuse_index(cls, value: Any) -> Any:
        if isinstance(value, dict) and "index" in value:
            raise ValueError(f"`{value['index']}` {card_ids.INDEX_REFUSAL}")
        return value

    @model_validator(mode="after")
    def _needs_identity(self) -> Self:
        if not self.uuid and not self.pci:
            raise ValueError("give the card's `uuid` or `pci`; `turnout gpus` lists them")
        return self


class BackendTimeouts(Section):
    connect: Duration = 5
    first_token: Duration = 600
    idle: Duration = 120
    whole_reply: Duration = 3600
    start: Duration = 300


class Timeouts(BackendTimeouts):
    queue: Duration = 300
    upload: Duration = 120
    drain: Duration = 120
    stored_response: Duration = 86400
    record: Duration = 30 * 86400


class WakeSettings(Section):
    short_key = "mac"

    mac: Mac | None = None
    to: PacketAddress = Address("255.255.255.255", 9)
    command: Command | None = Field(default=None, repr=False)
    within: Duration = 180

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        if (self.mac is None) == (self.command is None):
            raise ValueError("give either the machine's `mac`, or a `command` that wakes it")
        if self.command and "to" in self.model_fields_set:
            raise ValueError("`to` is where a magic packet goes, so it needs `mac`; remove it")
        return self


class BackendSettings(Switchable):
    short_key = "url"

    url: ServerRoot = ""
    engine: Annotated[
        Literal[
            "auto", "llamacpp", "llamacpp-python", "vllm", "sglang", "ollama", "turnout", "openai"
        ],
        one_of(
            "auto",
            "llamacpp",
            "llamacpp-python",
            "vllm",
            "sglang",
            "ollama",
            "turnout",
            "openai",
            llamaserver="llamacpp",
        ),
    ] = "auto"
    api_key: Secret | None = Field(default=None, repr=False)
    admin_key: Secret | None = Field(default=None, repr=False)
    wake: WakeSettings | None = None
    gpus: Names = ()
    min_free_vram: Size | None = None
    context: Tokens | None = None
    shared_context: bool = False
    slots: PositiveInt | None = None
    discover: bool | None = None
    replicas: bool = False
    timeouts: BackendTimeouts = BackendTimeouts()
    vram: SizeOrAuto = None
    command: Command | None = Field(default=None, repr=False)
    args: Command | None = Field(default=None, repr=False)
    stop_command: Command | None = None
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    place_on: Names = ()
    gpu_count: PositiveInt = 1
    preload: bool = False
    pinned: bool = False
    idle_stop: DurationOrOff = 0
    sleep: bool = False
    group: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _started_on_this_machine(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("command") and not value.get("url"):
            return {**value, "url": "http://127.0.0.1:{port}"}
        return value

    @property
    def amends_a_folder(self) -> bool:
        """Whether it is no server of its own, but settings for a folder's model of its name."""
        return not self.url

    @property
    def optional_flags(self) -> tuple[str, ...]:
        """Its command ends with these, and is tried without them if it fails."""
        return ()

    @property
    def cards(self) -> tuple[str, ...]:
        """Returns every card that it may use."""
        return self.place_on or self.gpus

    @property
    def address(self) -> str | None:
        """Turnout connects to this address in place of the URL's host."""
        return None

    @property
    def _place(self) -> str:
        return f"{self.url} at {self.address}" if self.address else self.url

    @property
    def card_count(self) -> int:
        return self.gpu_count if self.place_on else len(self.gpus)

    @property
    def server(self) -> object:
        """Its address, and what any process is started from. A change makes it another server."""
        recipe = (self.command, frozenset(self.env.items()), self.gpus, self.place_on)
        return (self.url, *recipe, self.gpu_count) if self.command else self._place

    @cached_property
    def server_digest(self) -> str:
        """A digest of `server`, which is the same in every process and gives away no key."""
        recipe = (self.command, sorted(self.env.items()), self.gpus, self.place_on, self.gpu_count)
        text = ascii((self.url, *recipe) if self.command else self._place)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def saves_cache(self) -> bool:
        return any("{cache}" in word for word in (*(self.command or ()), *self.env.values()))


class FolderSettings(Section):
    short_key = "path"

    path: Annotated[str, Field(min_length=1)]
    enabled: bool = True
    command: Command = Field(default=("llama-server", "--jinja"), repr=False)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    place_on: Names | None = None
    context: Tokens | None = None
    idle_stop: DurationOrOff = 900
    group: str | None = None
    exclude: Names = ()
    timeouts: BackendTimeouts = BackendTimeouts()


class UsualFolder(FolderSettings):
    """Nobody has named it, so it is no mistake if it is missing or empty."""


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
    field: Annotated[str, one_of("reasoning_content", "reasoning")] = "reasoning_content"
    on_empty: Annotated[Literal["auto", "promote", "keep"], one_of("auto", "promote", "keep")] = (
        "auto"
    )
    thinking: Annotated[
        Literal["auto", "off"],
        one_of("auto", "off", no="off", false="off", on="auto", yes="auto", true="auto"),
    ] = "auto"
    budget: TokensOrTime | None = None
    efforts: dict[Annotated[str, one_of(*EFFORTS)], TokensOrTime] = Field(default_factory=dict)
    markers: Annotated[
        tuple[Markers, ...], PlainValidator(_markers, json_schema_input_type=str | list[str])
    ] = FAMILIES["auto"]
    opened: bool | None = None  # None leaves it to the template.
    history: Annotated[Literal["keep", "drop", "inline"], one_of("keep", "drop", "inline")] = "keep"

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
    overflow: Annotated[Literal["reject", "truncate"], one_of("reject", "truncate")] = "reject"
    max_output: Tokens | None = None
    min_output: Tokens = 256
    tokenizer: str | None = None
    image_tokens: Tokens = 1024
    audio_tokens: Tokens = 1024


class ModelBackend(Section):
    short_key = "backend"

    backend: str
    model: str | None = None
    context: Tokens | None = None
    vram: Size | None = None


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
    affinity: bool = True
    resume: bool | None = None
    read_ahead: bool = True
    steady_prompt: bool = False
    repair: Annotated[
        frozenset[Repair],
        PlainValidator(
            _repairs, json_schema_input_type=bool | tuple[Repair, ...] | dict[Repair, bool]
        ),
    ] = ALL_REPAIRS
    loops: Annotated[Literal["stop", "keep"], one_of("stop", "keep")] = "stop"
    capabilities: Annotated[tuple[_Published, ...], OneOrMore] | None = None
    defaults: Parameters = Field(default_factory=dict)
    overrides: Parameters = Field(default_factory=dict)
    context: ContextSettings = ContextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()


class ModelSettings(ModelDefaults):
    short_key = "backends"

    backends: Annotated[tuple[ModelBackend, ...], OneOrMore] = ()
    aliases: Names = ()
    fallback: Names = ()


class ClientLimits(Section):
    requests: Quotas = ()
    tokens: Quotas = ()


class ClientSettings(Section):
    short_key = "api_key"

    api_key: Keys | None = Field(default=None, repr=False)
    models: Names | None = None
    priority: int = 0
    max_concurrent: PositiveInt | None = None
    share_cache: bool = False
    limits: ClientLimits = ClientLimits()
    reasoning: ReasoningSettings = ReasoningSettings()


class Limits(Section):
    body: Size = 64 << 20
    messages: PositiveInt = 50_000
    event: Size = 32 << 20
    reply: Size = 256 << 20
    max_queued: NonNegativeInt = 1000
    cache_disk: Size = 20 << 30
    stored_responses: Size = 128 << 20
    records: Size = 512 << 20
    captures: Size = 64 << 20


class LogSettings(Section):
    short_key = "level"

    level: Annotated[str, one_of("debug", "info", "warning", "error", warn="warning")] = "info"
    format: Annotated[str, one_of("text", "json")] = "text"


class TlsSettings(Section):
    cert: str
    key: str | None = None  # It is not needed if the certificate's file holds the key too.


class Config(Section):
    """The whole of routes.yaml, with the profile that is in force laid over it."""

    listen: Listen = Address("127.0.0.1", 4000)
    gpus: dict[str, GpuSettings] = Field(default_factory=dict)
    backends: dict[str, BackendSettings] = Field(default_factory=dict)
    folders: Annotated[tuple[FolderSettings, ...], OneOrMore] = ()
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    model_defaults: ModelDefaults = ModelDefaults()
    discover: bool = True
    profile: str | None = None
    profiles: dict[str, dict[str, Any] | None] = Field(default_factory=dict, repr=False)
    clients: dict[str, ClientSettings] = Field(default_factory=dict)
    admin_key: Key | None = Field(default=None, repr=False)
    viewer_key: Key | None = Field(default=None, repr=False)
    public_metrics: bool | None = None  # None leaves it to whether there are keys.
    cors_origins: Annotated[tuple[WebOrigin, ...], OneOrMore] = ()
    tls: TlsSettings | None = None
    state: FolderOrOff = "auto"
    cluster: ValkeyUrl | None = Field(default=None, repr=False)
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    capture: Annotated[
        Literal["off", "errors", "all"],
        one_of("off", "errors", "all", no="off", false="off", on="all", yes="all", true="all"),
    ] = "off"
    heartbeat: DurationOrOff = 15
    heartbeat_whole: bool = False
    poll: Duration = 2
    log: LogSettings = LogSettings()

    _variables: list[tuple[KeyPath, str]] = PrivateAttr(default_factory=list)

    def with_variables(self, variables: list[tuple[KeyPath, str]]) -> Self:
        self._variables = variables
        return self

    def variables_in(self, *section: str) -> set[str]:
        """The environment variables that this part of the file was filled in from."""
        return {name for path, name in self._variables if path[: len(section)] == section}

    def key_variables(self) -> set[str]:
        """Returns the environment variables that hold a caller's key."""
        of_clients = (
            name
            for path, name in self._variables
            if path[0] == "clients" and all(k == "api_key" or type(k) is int for k in path[2:])
        )
        return self.variables_in("admin_key").union(self.variables_in("viewer_key"), of_clients)

    @property
    def own_backends(self) -> dict[str, BackendSettings]:
        return {name: each for name, each in self.backends.items() if not each.amends_a_folder}

    @property
    def is_open_to_anyone(self) -> bool:
        return not self.clients or any(client.api_key is None for client in self.clients.values())

    @property
    def has_keys(self) -> bool:
        of_clients = any(client.api_key is not None for client in self.clients.values())
        return bool(of_clients or self.admin_key or self.viewer_key)

    def settings_for(self, model: str) -> ModelSettings:
        """A model's own keys over `model_defaults`. A discovered model has none of its own."""
        shared = ModelSettings().model_copy(update=dict(self.model_defaults))
        return self.models[model].over(shared) if model in self.models else shared

    def cards(self) -> dict[str, GpuSettings]:
        """Every card that the file mentions, by the name that it uses."""
        used = [name for backend in self.backends.values() for name in backend.cards]
        used += [name for folder in self.folders for name in folder.place_on or ()]
        return self.gpus | {name: self.card(name) for name in dict.fromkeys(used)}

    def switchables(self) -> Iterator[Switchable]:
        yield from self.gpus.values()
        yield from self.backends.values()

    def card(self, name: str) -> GpuSettings:
        """Finds a card by its name or by its address."""
        if name in self.gpus:
            return self.gpus[name]
        bare = GpuSettings.model_validate(name)
        return next((card for card in self.gpus.values() if card.is_at(bare)), bare)

    def tokenizers(self) -> list[str]:
        names = (model.context.tokenizer for model in (self.model_defaults, *self.models.values()))
        return list(dict.fromkeys(filter(None, names)))
