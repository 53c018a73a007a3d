"""The keys of routes.yaml, each with its default and its meaning.

The meanings go into the JSON Schema and the manual. A model's keys are in `model_settings`.
"""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from proxy.config import card_ids
from proxy.config.commands import Command
from proxy.config.keys import Key, Keys
from proxy.config.model_settings import ModelDefaults, ModelSettings, ReasoningSettings
from proxy.config.quota import Quotas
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
    Secret,
    ServerRoot,
    Size,
    SizeOrAuto,
    Tokens,
    Url,
    ValkeyUrl,
    WebOrigin,
    one_of,
)

ANONYMOUS = "anonymous"
PLAYGROUND = "(playground)"  # The page's playground has this name as a client.
LAUNCHED = "(launch)"  # So is an agent named that `turnout launch` has borrowed a key for.
DEFAULT_MARGIN = 1 << 30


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
    """ComfyUI answers at this address."""
    free_after: Duration | None = None
    """When a model needs the memory and ComfyUI has been idle this long, it is asked to unload."""
    comes_first: bool = False
    """With `true`, the models on the card stop when ComfyUI gets a job."""


class Switchable(Section):
    enabled: bool = True
    """With `false`, it finishes its replies and gets no more requests."""
    disabled_until: Moment | None = None
    """It is out of service until this time."""


class GpuSettings(Switchable):
    uuid: Uuid | None = None
    """This or `pci` says which card is meant. `turnout gpus` lists both."""
    pci: Pci | None = None
    """This is the card's PCI address."""
    exporter: Url | None = None
    """For a card in another machine, this is the URL of its Prometheus exporter."""
    reserve: Size = 0
    """Turnout's own loads leave this much memory free for other programs."""
    margin: Size = DEFAULT_MARGIN
    """This much is also kept free, in case a server takes more than was planned."""
    comfyui: ComfyUiSettings | None = None
    """A ComfyUI shares the card."""
    unified: bool | None = None
    """This says whether the card shares the system's memory. Without it, Turnout guesses."""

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
    """Connecting to a backend may take this long."""
    first_token: Duration = 600
    """A stream may take this long to its first token."""
    idle: Duration = 120
    """After that, a stream may be silent for this long. One with tools gets five times as long, or
    `first_token` if that is longer."""
    whole_reply: Duration = 3600
    """A reply that is not streamed may take this long."""
    start: Duration = 300
    """A server may take this long from its `command` until it is ready."""


class Timeouts(BackendTimeouts):
    queue: Duration = 300
    """A request may wait this long for a slot or a card. Loading does not count."""
    upload: Duration = 120
    """A request's headers may take this long to arrive, and so may its body."""
    drain: Duration = 120
    """After SIGTERM, running and waiting requests have this long to finish."""
    stored_response: Duration = 86400
    """A response of `/v1/responses` is kept for this long after its last use."""
    record: Duration = 30 * 86400
    """A request's record is kept for this long."""


class WakeSettings(Section):
    short_key = "mac"

    mac: Mac | None = None
    """Turnout sends the magic packet for this address."""
    to: PacketAddress = Address("255.255.255.255", 9)
    """The packet goes here. Give your network's broadcast address if there are several networks."""
    command: Command | None = Field(default=None, repr=False)
    """Turnout runs this in place of sending a packet."""
    within: Duration = 180
    """The server must answer within this time."""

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
    """This is the server's address. A `user:password@` in it is sent as basic authentication."""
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
    """Turnout recognises the engine, unless you name it: `llamacpp`, `llamacpp-python`, `vllm`,
    `sglang`, `ollama`, `turnout`, or `openai` for any other."""
    api_key: Secret | None = Field(default=None, repr=False)
    """Turnout sends this to the server as a Bearer token."""
    admin_key: Secret | None = Field(default=None, repr=False)
    """For another Turnout, this lets this one unload its models and read their logs."""
    wake: WakeSettings | None = None
    """This wakes the server's machine when a request needs it."""
    gpus: Names = ()
    """It uses all of these cards, given by name, UUID or PCI address."""
    min_free_vram: Size | None = None
    """It gets no requests while less than this is free on its card."""
    context: Tokens | None = None
    """This is the server's window. It can lower what the server reports, but not raise it."""
    shared_context: bool = False
    """With `true`, its slots share one window, and a request waits until that has room."""
    slots: PositiveInt | None = None
    """It gets this many requests at a time. Without it, the server's own figure counts."""
    discover: bool | None = None
    """With `false`, its models are served only through entries under `models`."""
    replicas: bool = False
    """With `true`, each address of the URL's host becomes a backend."""
    timeouts: BackendTimeouts = BackendTimeouts()
    """It can have its own `connect`, `first_token`, `idle`, `whole_reply` and `start`."""
    vram: SizeOrAuto = None
    """It uses this much on each card once loaded. Without it, Turnout estimates and measures."""
    command: Command | None = Field(default=None, repr=False)
    """Turnout runs this on demand, and fills in `{port}`, `{gpus}`, `{cache}` and `{context}`."""
    args: Command | None = Field(default=None, repr=False)
    """In an entry for a folder's model, these flags are added to the folder's command."""
    stop_command: Command | None = None
    """Turnout runs this before it ends the process."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """The command gets these environment variables too."""
    place_on: Names = ()
    """Turnout starts it on whichever of these cards has room."""
    gpu_count: PositiveInt = 1
    """It spans this many of the cards in `place_on`."""
    preload: bool = False
    """With `true`, it is started with no request, as soon as it fits."""
    pinned: bool = False
    """With `true`, it is never stopped for being idle or to make room."""
    idle_stop: DurationOrOff = 0
    """It is stopped or put to sleep after this long with no request."""
    sleep: bool = False
    """With `true`, a vLLM or SGLang makes room by sleeping."""
    group: str | None = None
    """Of the backends that have the same name here, only one runs at a time."""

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
    """Each GGUF model below this folder becomes a backend that starts on demand."""
    enabled: bool = True
    """With `false`, none of its models is served."""
    command: Command = Field(default=("llama-server", "--jinja"), repr=False)
    """Turnout runs this, and adds the model, projector, window, cache and port."""
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """The command gets these environment variables too."""
    place_on: Names | None = None
    """Turnout chooses among these cards. Without it, every local card is used."""
    context: Tokens | None = None
    """Each model is started with this window. Without it, it gets the largest that fits."""
    idle_stop: DurationOrOff = 900
    """A model stops after this long with no request."""
    group: str | None = None
    """Of the backends that have the same name here, only one runs at a time."""
    exclude: Names = ()
    """Files with these names are left out. `*` stands for any text."""
    timeouts: BackendTimeouts = BackendTimeouts()
    """These mean the same as for a backend."""


class UsualFolder(FolderSettings):
    """Nobody has named it, so it is no mistake if it is missing or empty."""


class ClientLimits(Section):
    requests: Quotas = ()
    """It may send this many requests, such as `60/min`."""
    tokens: Quotas = ()
    """It may use this many tokens, such as `[2M/day, 30M/month]`."""


class ClientSettings(Section):
    short_key = "api_key"

    api_key: Keys | None = Field(default=None, repr=False)
    """This is one key or a list. With `[]`, the client cannot get in."""
    models: Names | None = None
    """It may use only these models and their fallbacks. `*` stands for any text."""
    priority: int = 0
    """A higher number goes first in the queue."""
    max_concurrent: PositiveInt | None = None
    """It may have this many requests queued or running."""
    share_cache: bool = False
    """Clients that have `true` share their cached prompts with each other."""
    limits: ClientLimits = ClientLimits()
    """Past one of these, it gets 429."""
    reasoning: ReasoningSettings = ReasoningSettings()
    """These settings win over the model's."""


class Limits(Section):
    body: Size = 64 << 20
    """A request's body may be this large."""
    messages: PositiveInt = 50_000
    """A request may have this many messages."""
    event: Size = 32 << 20
    """One event in a backend's stream may be this large."""
    reply: Size = 256 << 20
    """A backend's reply may be this large."""
    max_queued: NonNegativeInt = 1000
    """This many requests may wait, over all models."""
    cache_disk: Size = 20 << 30
    """Saved prompt caches may take this much disk. With `0`, none are saved."""
    stored_responses: Size = 128 << 20
    """The responses of `/v1/responses` may take this much memory. With `0`, none are kept."""
    records: Size = 512 << 20
    """`usage.sqlite` may be this large. With `0`, only each day's totals are kept."""
    captures: Size = 64 << 20
    """Captured bodies may take this much memory."""


class LogSettings(Section):
    short_key = "level"

    level: Annotated[str, one_of("debug", "info", "warning", "error", warn="warning")] = "info"
    """This is `debug`, `info`, `warning` or `error`."""
    format: Annotated[str, one_of("text", "json")] = "text"
    """With `json`, each line is a JSON object."""


class TlsSettings(Section):
    cert: str
    """This is the certificate's file, in PEM."""
    key: str | None = None
    """This is the key's file, unless the certificate's holds the key too."""


class Config(Section):
    """The whole of routes.yaml, with the profile that is in force laid over it."""

    listen: Listen = Address("127.0.0.1", 4000)
    """Turnout listens at this address."""
    gpus: dict[str, GpuSettings] = Field(default_factory=dict)
    """This gives cards names and settings. Local cards are found without it."""
    backends: dict[str, BackendSettings] = Field(default_factory=dict)
    """Each is a model server, which runs already or has a `command`."""
    folders: Annotated[tuple[FolderSettings, ...], OneOrMore] = ()
    """These are folders of GGUF files."""
    models: dict[str, ModelSettings] = Field(default_factory=dict)
    """Each is a name that clients ask for."""
    model_defaults: ModelDefaults = ModelDefaults()
    """Every model gets these settings. Any key of a model works, except `backends`, `aliases` and
    `fallback`."""
    discover: bool = True
    """With `false`, only the entries under `models` are served."""
    profile: str | None = None
    """This profile is in force."""
    profiles: dict[str, dict[str, Any] | None] = Field(default_factory=dict, repr=False)
    """Each is a set of changes to `gpus`, `backends`, `folders`, `models` and `model_defaults`."""
    clients: dict[str, ClientSettings] = Field(default_factory=dict)
    """Once there is a client, every request needs a key, unless one is named `anonymous`.
    That one takes every request with no key or an unknown one."""
    admin_key: Key | None = Field(default=None, repr=False)
    """The page and the admin routes need this key. If the file has only other keys, Turnout makes
    it."""
    viewer_key: Key | None = Field(default=None, repr=False)
    """This key opens the page, the metrics and the usage, and can change nothing."""
    public_metrics: bool | None = None
    """With `true`, `/metrics` never needs a key, and with `false` it always does. Otherwise other
    machines need one once the file has keys."""
    cors_origins: Annotated[tuple[WebOrigin, ...], OneOrMore] = ()
    """Web pages at these origins may call the clients' routes. `"*"` allows all."""
    tls: TlsSettings | None = None
    """This turns on HTTPS. A renewed certificate needs a restart."""
    state: FolderOrOff = "auto"
    """This is the state folder, or `off`."""
    cluster: ValkeyUrl | None = Field(default=None, repr=False)
    """This is the URL of a Valkey server, which several replicas share."""
    timeouts: Timeouts = Timeouts()
    """These say how long things may take."""
    limits: Limits = Limits()
    """These say how large things may grow."""
    capture: Annotated[
        Literal["off", "errors", "all"],
        one_of("off", "errors", "all", no="off", false="off", on="all", yes="all", true="all"),
    ] = "off"
    """With `errors` or `all`, Turnout keeps requests' bodies in memory, for the admin to see."""
    heartbeat: DurationOrOff = 15
    """After this much silence in a stream, Turnout sends an empty chunk. It can be `off`."""
    heartbeat_whole: bool = False
    """With `true`, Turnout also sends spaces while a reply that is not streamed is awaited. A later
    failure then comes with status 200."""
    poll: Duration = 2
    """Turnout reads the backends and the cards this often."""
    log: LogSettings = LogSettings()
    """The log goes to standard error."""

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
