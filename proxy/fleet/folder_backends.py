"""The config as it applies right now: with the folders' models, and what is disabled for a while.

It is a pure function of the file, the disk, the cards and the time.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeVar

from proxy.config.flags import CONTEXT, LlamaFlags, read_llama_flags
from proxy.config.schema import BackendSettings, Config, FolderSettings, Switchable
from proxy.fleet.folder_cards import FolderCards
from proxy.fleet.folder_commands import command_for, draft_flags, window_flags
from proxy.gpus.cards import Card
from proxy.modelfiles.folders import FolderModel
from proxy.modelfiles.headers import Header, ModelKind
from proxy.modelfiles.memory import VramEstimator
from proxy.modelfiles.survey import Survey

_Switchable = TypeVar("_Switchable", bound=Switchable)
_NO_ENTRY = BackendSettings()
# An entry's other keys replace what the folder gives.
_COMBINED = {"args", "enabled", "env", "context", "timeouts", "engine"}


class FolderBackend(BackendSettings):
    model: FolderModel
    file_written: int
    draft_flags: tuple[str, ...]
    folder_is_enabled: bool

    @property
    def server(self) -> object:
        """The file is part of its identity, so that one which is replaced is loaded again."""
        return super().server, self.file_written

    @property
    def optional_flags(self) -> tuple[str, ...]:
        return self.draft_flags


def with_folder_backends(
    file: Config, survey: Survey, cards: Sequence[Card], now: datetime
) -> Config:
    file = file.model_copy(update={"gpus": {n: _at(now, each) for n, each in file.gpus.items()}})
    caps = _caps(file)
    usual_cap = file.model_defaults.context.limit
    backends = {name: _at(now, each) for name, each in file.own_backends.items()}
    for folder in file.folders:
        usual = FolderCards.of(folder.place_on, file, cards)
        if folder.command[0] == "llama-server" and folder.path in survey.with_llama_app:
            folder = folder.model_copy(update={"command": ("llama", "serve", *folder.command[1:])})
        for name, model in survey.models.get(folder.path, {}).items():
            if name not in backends:
                entry = _at(now, file.backends.get(name, _NO_ENTRY))
                on = FolderCards.of(entry.cards, file, cards) if entry.cards else usual
                backends[name] = _backend(
                    folder, entry, model, survey, on, caps.get(name, usual_cap)
                )
    capped = {name: _capped(each, caps.get(name, usual_cap)) for name, each in backends.items()}
    return file.model_copy(update={"backends": capped})


def _at(now: datetime, entry: _Switchable) -> _Switchable:
    if entry.disabled_until is None:
        return entry
    change = {"enabled": False} if now < entry.disabled_until else {"disabled_until": None}
    return entry.model_copy(update=change)


def _caps(file: Config) -> dict[str, int | None]:
    """Returns the highest cap of the models that use each backend. None means that one has none."""
    caps: dict[str, int | None] = {}
    for name in file.models:
        model = file.settings_for(name)
        uses = [(each.backend, each.context) for each in model.backends] or [(name, None)]
        for backend, own in uses:
            cap = min(filter(None, (own, model.context.limit)), default=None)
            other = caps.get(backend, cap)
            caps[backend] = cap and other and max(cap, other)
    return caps


def _capped(backend: BackendSettings, cap: int | None) -> BackendSettings:
    """A window that Turnout chooses would only waste memory beyond the cap."""
    if not cap or CONTEXT not in (backend.command or ()):
        return backend
    return backend.model_copy(update={"context": min(cap, backend.context or cap)})


def _backend(
    folder: FolderSettings,
    entry: BackendSettings,
    model: FolderModel,
    survey: Survey,
    cards: FolderCards,
    cap: int | None,
) -> BackendSettings:
    header = survey.headers[model.path]
    assert isinstance(header, Header)
    context = entry.context or folder.context
    combined = {
        "command": (*folder.command, *window_flags(folder, entry, cap), *(entry.args or ())),
        "env": folder.env | entry.env,
        "context": context and min(context, cap or context),
    }
    folder = folder.model_copy(update=combined)
    command = command_for(folder, model, header)
    flags = LlamaFlags(read_llama_flags(command, folder.env))
    count = len(entry.gpus) or cards.needed_by(
        VramEstimator.of(flags, survey.headers, on_cards=True)
    )
    own = {key: getattr(entry, key) for key in entry.model_fields_set - _COMBINED}
    room = cards.room(own.get("gpu_count", count))
    drafting = draft_flags(model, flags, survey.headers, room, cap)
    # Where no memory can be read, one of each kind runs at a time.
    takes_turns = cards.is_blind and not entry.pinned
    given: dict[str, Any] = {
        "engine": "llamacpp",
        "url": "http://127.0.0.1:{port}",
        "enabled": folder.enabled and entry.enabled,
        "command": (*command, *drafting),
        "env": folder.env,
        "context": folder.context,
        "shared_context": model.kind is ModelKind.CHAT and flags.pools < flags.slots,
        "place_on": () if entry.gpus else cards.names,
        "gpu_count": count,
        "idle_stop": folder.idle_stop,
        "timeouts": entry.timeouts.over(folder.timeouts),
        "group": folder.group or (f"{model.kind} models of the folders" if takes_turns else None),
    }
    return FolderBackend.model_construct(
        **given | own,
        model=model,
        file_written=header.written,
        draft_flags=drafting,
        folder_is_enabled=folder.enabled,
    )
