"""The format of `learned.json`. Every later release must read each version whole."""

from dataclasses import asdict, dataclass, field
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, TypeAdapter

from proxy.core import jsonio
from proxy.state.folder import FromALaterRelease

FILE = "learned.json"
VERSION = 1

_Amount = Annotated[float, Field(ge=0, le=1e9)]
_Positive = Annotated[float, Field(ge=1e-30, le=1e9)]
_Observations = Annotated[int, Field(ge=0, le=1000)]
Mean = tuple[_Amount, _Observations]  # a value, and how many observations it rests on
# Seconds for a request, a prompt token, an output token, and three kinds of delay by others.
SavedRates = tuple[_Positive, _Positive, _Positive, _Amount, _Amount, _Amount]


@dataclass
class SavedModelStats:
    tokens_per_byte: tuple[_Positive, _Observations]
    returning: Mean
    gap: Mean
    outputs: list[tuple[NonNegativeInt, Mean]]
    any_output: _Amount
    rates: SavedRates | None


@dataclass
class SavedTargetStats:
    rates: SavedRates | None
    load: Mean
    reports_cache: bool
    chances: list[tuple[Annotated[float, Field(ge=0, le=1)], _Observations]]
    prompts: list[tuple[NonNegativeInt, ...]]  # lengths and checksums, the latest first


@dataclass
class SavedModel:
    window: PositiveInt | None
    fingerprint: str
    can_think: bool | None
    template_reads_effort: bool
    capabilities: dict[str, bool] = field(default_factory=dict)
    size: NonNegativeInt = 0


@dataclass
class SavedRun:
    """What a server that Turnout starts or wakes was like when it last ran."""

    engine: str
    models: dict[str, SavedModel]
    slots: PositiveInt | None
    shares_context: bool
    load_seconds: _Amount
    configured_vram: NonNegativeInt | None
    measured_vram: NonNegativeInt
    given_context: NonNegativeInt = 0


@dataclass
class SavedQuirks:
    model: str
    fingerprint: str
    repairs: dict[str, tuple[str, ...]]  # with the details of each


@dataclass
class SavedBackend:
    stamp: str  # The rest holds only while this is the same.
    profiles: dict[str, SavedTargetStats]
    run: SavedRun | None
    wake_seconds: _Amount
    sleep_mark: str | None
    vram_to_wake: NonNegativeInt | None
    quirks: list[SavedQuirks] = field(default_factory=list)


@dataclass
class LearnedFile:
    version: int = VERSION
    models: dict[str, SavedModelStats] = field(default_factory=dict)
    backends: dict[str, SavedBackend] = field(default_factory=dict)
    file_names: dict[str, str] = field(default_factory=dict)  # of the folders' models, by path
    # For each of those, a checksum of its weights and the day on which it was last seen.
    files_seen: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = field(default_factory=dict)


def parse(content: bytes) -> LearnedFile:
    """Raises ValueError if it is damaged."""
    value = jsonio.loads(content)
    if (jsonio.positive_int(jsonio.as_object(value).get("version")) or 0) > VERSION:
        raise FromALaterRelease
    return TypeAdapter(LearnedFile).validate_python(value)


def written(learned: LearnedFile) -> bytes:
    return jsonio.dumps(asdict(learned))
