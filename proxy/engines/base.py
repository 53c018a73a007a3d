"""Any OpenAI-compatible server, and the facts in which the other engines differ from it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from proxy.chat.events import Usage
from proxy.chat.repairs.table import Quirks
from proxy.chat.thinking import Thinking
from proxy.config.capabilities import PUBLISHED, Capabilities, Capability, known
from proxy.core import promtext
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.engines.machine_report import MachineReport
from proxy.upstream.peer import BadAnswer, Peer

_WINDOW_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window")


@dataclass(frozen=True, slots=True)
class ModelFacts:
    window: int | None = None
    loaded: bool = True
    vram: int = 0  # The server reports this while the model is loaded.
    # Equal fingerprints mean the same template and tokenizer.
    fingerprint: str = ""
    can_think: bool | None = None
    described: bool = False  # It has said what it can do.
    was_asked: bool = False  # A probe has asked it what it can do, whether or not it answered.
    template_reads_effort: bool = False
    slots: int | None = None  # It is None unless the model has slots of its own.
    capabilities: Capabilities = field(default_factory=dict)
    size: int = 0  # This is the size of its weights.
    details: Json = field(default_factory=dict)  # as Ollama shows them
    # These come from its Modelfile, which Ollama's /v1 overrules.
    sampling: Json = field(default_factory=dict)
    alias_of: str = ""  # It shares that model's slots and cache.
    comes_back: bool = False  # Another Turnout lists it only because this one does.


@dataclass(frozen=True, slots=True)
class ServerFacts:
    models: dict[str, ModelFacts] = field(default_factory=dict)
    slots: int | None = None
    has_slots_by_model: bool = False
    # Only another Turnout gives this. It changes at every probe, and no target is made from it.
    machine: MachineReport | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class EngineLoad:
    running: int = 0
    waiting: int = 0
    kv_used: float = 0.0


@dataclass(frozen=True, slots=True)
class Partial:
    """A reply so far, for an engine to go on from."""

    reasoning: str
    answer: str
    still_thinking: bool = False


class Detour(NamedTuple):
    """Another route for a request."""

    path: str
    body: Json
    # It turns the route's reply, or a chunk of it, into the usual shape.
    translate: Callable[[Json], Json] | None = None


class Reading(NamedTuple):
    """How many tokens of a prompt an engine had cached, and how many it read."""

    cached: int
    read: int

    @classmethod
    def of_reply(cls, reply: Json) -> "Reading":
        usage = Usage.read(as_object(reply.get("usage")))
        cached = usage.cached or positive_int(as_object(reply.get("timings")).get("cache_n")) or 0
        return cls(cached, max(usage.prompt - cached, 0))


class CannotSleep(Exception):
    """The server cannot sleep. The message says what to change."""


def with_template_arguments(body: Json, **arguments: object) -> None:
    body["chat_template_kwargs"] = {**as_object(body.get("chat_template_kwargs")), **arguments}


def spell_as(body: Json, name: str, other: str) -> None:
    if body.get(name) is None and body.get(other):
        body[name] = body[other]


def text_from(path: str, value: object) -> str:
    if not isinstance(value, str):
        raise BadAnswer(path, 200, b"")
    return value


def is_listed_as_loaded(entry: Json) -> bool:
    """Only llama-swap and llama.cpp's router tell this in their lists."""
    return as_object(entry.get("status")).get("value") in (None, "loaded")


def listed_capabilities(entry: Json) -> Capabilities:
    """Reads capabilities as Turnout 0.2 or llama.cpp's router lists them."""
    names = entry.get("capabilities")
    inputs = as_object(entry.get("architecture"))
    told = {each: True for each in PUBLISHED if isinstance(names, list) and each in names}
    if isinstance(kinds := inputs.get("input_modalities"), list):
        told |= known(vision="image" in kinds, audio="audio" in kinds)
    return told


class Engine:
    """Knows how one kind of server differs: its routes, its fields and what it can do.

    An engine holds no state, since one instance serves every backend of its kind. This base class
    is any OpenAI-compatible server.
    """

    name: ClassVar[str] = "openai"
    # It fits prompts and mends requests and replies by itself, so none of that is done twice.
    is_turnout: ClassVar[bool] = False
    # It reads earlier reasoning from this field. None leaves the client's own spelling alone.
    history_field: ClassVar[str | None] = None
    # This is the one output limit that it obeys. None keeps the client's own spelling.
    limit_field: ClassVar[str | None] = None
    default_completion_limit: ClassVar[int | None] = 16
    refuses_long_output: ClassVar[bool] = True
    # Half of a surrogate pair, as clients leave when they cut text, fails the whole request.
    needs_well_formed_text: ClassVar[bool] = False
    # llama-cpp-python takes only a UUID, and any unknown server may be a gateway to one.
    takes_any_request_id: ClassVar[bool] = False
    listing_ends_replies: ClassVar[bool] = False  # Asking for its models cuts off a running stream.
    hides_errors_in_streams: ClassVar[bool] = False  # It closes the connection, and says nothing.
    cuts_long_prompts: ClassVar[bool] = False
    window_needs_loading: ClassVar[bool] = False
    counts_tokens: ClassVar[bool] = False
    renders_prompts: ClassVar[bool] = False
    reads_ahead: ClassVar[bool] = False
    reads_in_steps: ClassVar[bool] = False  # It has slots, and `read_text`.
    reports_progress: ClassVar[bool] = False  # It does so in a stream that has `return_progress`.
    takes_images_in_results: ClassVar[bool] = False  # It does so with every template.
    has_budget: ClassVar[bool] = False
    constrains_output: ClassVar[bool] = False  # It holds a reply to a schema, even beside tools.
    # The engine lacks these, whatever its model can do.
    lacks: ClassVar[tuple[Capability, ...]] = ()
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    takes_cache_salt: ClassVar[bool] = False
    quirks: ClassVar[Quirks] = ()  # It gets these wrong without refusing the request.
    continues_answers: ClassVar[bool] = False
    continues_thinking: ClassVar[bool] = False
    repeats_prefill: ClassVar[bool] = False  # It does so in a whole reply, though not in a stream.
    usage_per_choice: ClassVar[bool] = False
    stream_options: ClassVar[Json] = {"include_usage": True}
    # These name its metrics for running requests, waiting requests and the use of the KV cache.
    load_metrics: ClassVar[tuple[str, ...]] = ()
    metrics_keep_it_awake: ClassVar[bool] = False
    saves_slots: ClassVar[bool] = False
    sleep_flags: ClassVar[str] = ""  # It must be started with these to be able to sleep.

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        """What it serves, given its `/v1/models` entries. This must not wake it."""
        return ServerFacts({entry["id"]: self._listed(entry) for entry in listing})

    async def is_still_there(self, peer: Peer) -> bool:
        """This is a harmless probe, for an engine whose `listing_ends_replies`."""
        raise NotImplementedError

    def _listed(self, entry: Json) -> ModelFacts:
        window = next((n for key in _WINDOW_KEYS if (n := positive_int(entry.get(key)))), None)
        return ModelFacts(
            window,
            is_listed_as_loaded(entry),
            fingerprint=str(entry.get("root") or ""),
            capabilities=listed_capabilities(entry),
        )

    def listed_name(self, model: str, facts: ServerFacts) -> str | None:
        return model if model in facts.models else None

    async def prepare(self, peer: Peer, model: str, facts: ModelFacts) -> ModelFacts:
        """Find out what cannot be known before it is picked. This may load the model."""
        return facts

    async def read_load(self, peer: Peer) -> EngineLoad:
        values: dict[str, list[float]] = {name: [] for name in self.load_metrics}
        for sample in promtext.samples(await peer.get_text("/metrics"), self.load_metrics):
            values.get(sample.name, []).append(sample.value)
        running, waiting, *kv_use = values.values()
        kv_used = max((share for shares in kv_use for share in shares), default=0.0)
        return EngineLoad(int(sum(running)), int(sum(waiting)), kv_used)

    async def count(self, peer: Peer, body: Json) -> int:
        """The prompt tokens of a chat or completion request, by its template and tokenizer."""
        raise NotImplementedError

    async def render(self, peer: Peer, body: Json) -> str:
        """The prompt that its template makes of a chat request. Nothing is generated."""
        raise NotImplementedError

    async def rehearse(self, peer: Peer, body: Json) -> int | None:
        """An engine that cuts long prompts gives the size if it knows, or raises BadAnswer."""
        raise NotImplementedError

    def apply_thinking(self, body: Json, thinking: Thinking, facts: ModelFacts) -> None:
        # What an unknown server obeys is unknown, so it gets both common switches.
        if thinking.off:
            with_template_arguments(body, enable_thinking=False)
            body["reasoning_effort"] = "none"

    def respell(self, body: Json, window: int | None) -> None:
        """Change what it would ignore or refuse into what it obeys."""

    def detour(self, body: Json, facts: ModelFacts, *, is_from_ollama: bool) -> Detour | None:
        """Gives another route, if the usual one would not do all that is asked."""
        return None

    async def keep_alive(self, peer: Peer, model: str, seconds: float, *, embeds: bool) -> None:
        """Tell one that unloads by itself how long to keep a model that it has loaded."""

    async def cut_inputs(self, peer: Peer, body: Json, room: int) -> Json | None:
        """The request for embeddings with no input longer than that, or None if it cannot cut."""
        return None

    def continuation(self, body: Json, partial: Partial) -> Json:
        """The request that makes it go on from a partial reply."""
        raise NotImplementedError

    # Reading ahead

    async def has_loaded(self, peer: Peer, model: str, facts: ServerFacts) -> bool:
        """Whether a request would find the model loaded at this moment. This must not wake it."""
        return True

    async def read_text(self, peer: Peer, body: Json, text: str) -> Reading:
        """Has it read the beginning of that chat's prompt, and write nothing."""
        raise NotImplementedError

    # Keeping its cache over a restart, if it `saves_slots`

    async def describe_slots(self, peer: Peer) -> tuple[str, str]:
        """All that a saved slot must agree with, and the path of the model's file."""
        raise NotImplementedError

    async def save_slot(self, peer: Peer, slot: int, filename: str) -> int:
        """Returns how many tokens it held."""
        raise NotImplementedError

    async def restore_slot(self, peer: Peer, slot: int, filename: str) -> int:
        raise NotImplementedError

    async def erase_slot(self, peer: Peer, slot: int) -> None:
        raise NotImplementedError

    async def park_slots(self, peer: Peer) -> None:
        """Has it move what its slots hold to its cache in main memory."""
        raise NotImplementedError

    # Sleeping

    async def is_busy(self, peer: Peer) -> bool:
        if self.sleep_flags:
            with contextlib.suppress(BadAnswer):  # Its metrics are off.
                load = await self.read_load(peer)
                return bool(load.running or load.waiting)
        return False

    async def prepare_to_sleep(self, peer: Peer) -> str:
        """Returns the mark for `is_asleep`."""
        return ""

    async def sleep(self, peer: Peer) -> None:
        raise CannotSleep("only vLLM and SGLang can; remove its `sleep`")

    async def is_asleep(self, peer: Peer, mark: str | None) -> bool:
        """`mark` is None unless Turnout has put it to sleep."""
        return False

    async def wake(self, peer: Peer) -> None:
        raise NotImplementedError
