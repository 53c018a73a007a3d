"""The config as it applies right now: with the folders' models, and what is disabled for a while.

It is a pure function of the file, the disk, the cards and the time.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import TypeVar

from proxy.config.flags import CONTEXT, LlamaFlags, read_llama_flags, whole_cells
from proxy.config.schema import BackendSettings, Config, FolderSettings, Switchable
from proxy.gpus.cards import Card
from proxy.modelfiles.folders import FolderModel
from proxy.modelfiles.headers import Header, ModelKind
from proxy.modelfiles.memory import SHORTEST_WINDOW, VramEstimator, grows_with_slots
from proxy.modelfiles.survey import Survey

# Such a model must take a whole input in one batch, whose buffers grow with it.
_LONGEST_EMBEDDED = 8192
_KIND_FLAGS = {
    ModelKind.CHAT: (),
    ModelKind.EMBEDDING: ("--embeddings",),
    ModelKind.RERANKING: ("--reranking",),
}
_SHORT = {"--model": "-m", "--ctx-size": "-c", "--batch-size": "-b", "--ubatch-size": "-ub"}
_Switchable = TypeVar("_Switchable", bound=Switchable)


class _FolderBackend(BackendSettings):
    file_written: int

    @property
    def server(self) -> object:
        """The file is part of its identity, so that one which is replaced is loaded again."""
        return super().server, self.file_written


def with_folder_backends(
    file: Config, survey: Survey, cards: Sequence[Card], now: datetime
) -> Config:
    backends = {name: _at(now, each) for name, each in file.backends.items()}
    file = file.model_copy(update={"gpus": {n: _at(now, each) for n, each in file.gpus.items()}})
    for folder in file.folders:
        on = _cards_for(folder, file, cards)
        rooms = _rooms_by_vendor(file, on)
        if folder.command[0] == "llama-server" and folder.path in survey.with_llama_app:
            folder = folder.model_copy(update={"command": ("llama", "serve", *folder.command[1:])})
        for name, model in survey.models.get(folder.path, {}).items():
            if name not in backends:
                backends[name] = _backend(folder, model, survey, on, rooms)
    return file.model_copy(update={"backends": backends})


def _at(now: datetime, entry: _Switchable) -> _Switchable:
    if entry.disabled_until is None:
        return entry
    change = {"enabled": False} if now < entry.disabled_until else {"disabled_until": None}
    return entry.model_copy(update=change)


def _cards_for(
    folder: FolderSettings, file: Config, cards: Sequence[Card]
) -> dict[str, Card | None]:
    """The cards go by the names that the config gives them, or else by their addresses."""
    if folder.place_on is not None:
        return {
            name: next((card for card in cards if card.is_named_by(file.card(name))), None)
            for name in folder.place_on
        }
    local = [card for card in cards if not card.exporter and (card.pci or card.uuid)]
    # A processor's own graphics often has the most memory, and is the slowest.
    return {
        next(
            (name for name, each in file.gpus.items() if card.is_named_by(each)),
            card.pci or str(card.uuid),
        ): card
        for card in [card for card in local if not card.unified] or local
    }


def _rooms_by_vendor(file: Config, cards: dict[str, Card | None]) -> list[list[int]]:
    """What each card in service has for models, the largest first."""
    rooms = defaultdict(list)
    for name, card in cards.items():
        if card and card.total and (settings := file.card(name)).enabled:
            rooms[card.vendor].append(card.total - settings.reserve - settings.margin)
    return [sorted(each, reverse=True) for each in rooms.values()]


def _cards_needed(estimator: VramEstimator | None, rooms: list[list[int]]) -> int:
    """Returns the fewest cards of one vendor that hold the model, or else as many as there are."""
    most = max(map(len, rooms), default=1)
    need = estimator.at(SHORTEST_WINDOW).total if estimator and most > 1 else 0
    return next((n for n in range(1, most) if any(sum(each[:n]) >= need for each in rooms)), most)


def _command(folder: FolderSettings, model: FolderModel, header: Header) -> list[str]:
    own = LlamaFlags(read_llama_flags(folder.command, folder.env))
    context = CONTEXT
    added = {"--model": model.path}
    if model.projector and not own.is_on("--no-mmproj"):
        added["--mmproj"] = model.projector
    if model.kind is ModelKind.CHAT:
        if not grows_with_slots(header):  # Such a model reads its prompt again after a restore.
            added["--slot-save-path"] = "{cache}"
        if folder.context:
            window = min(folder.context, header.trained_window or folder.context)
            context = str(whole_cells(window) * own.pools)
    else:
        limits = (folder.context, header.trained_window, _LONGEST_EMBEDDED)
        window = min(filter(None, limits))
        context = str(whole_cells(window) * own.pools)
        added |= {"--batch-size": str(window), "--ubatch-size": str(window)}
        if model.kind is ModelKind.EMBEDDING and header.guessed_pooling:
            added["--pooling"] = header.guessed_pooling
    added["--ctx-size"] = context
    flags = [
        word
        for name, value in added.items()
        if name == "--model" or name not in own.values
        for word in (_SHORT.get(name, name), value)
    ]
    return [*folder.command, *flags, *_KIND_FLAGS[model.kind], "--port", "{port}"]


def _backend(
    folder: FolderSettings,
    model: FolderModel,
    survey: Survey,
    cards: dict[str, Card | None],
    rooms: list[list[int]],
) -> BackendSettings:
    header = survey.headers[model.path]
    assert isinstance(header, Header)
    command = _command(folder, model, header)
    flags = LlamaFlags(read_llama_flags(command, folder.env))
    estimator = VramEstimator.of(flags, survey.headers, on_cards=True)
    # Where no memory can be read, one of each kind runs at a time.
    is_blind = not any(card and card.total for card in cards.values())
    return _FolderBackend.model_construct(
        file_written=header.written,
        url="http://127.0.0.1:{port}",
        enabled=folder.enabled,
        engine="llamacpp",
        command=tuple(command),
        env=folder.env,
        context=folder.context,
        shared_context=model.kind is ModelKind.CHAT and flags.pools < flags.slots,
        place_on=tuple(cards),
        gpu_count=_cards_needed(estimator, rooms),
        idle_stop=folder.idle_stop,
        timeouts=folder.timeouts,
        group=folder.group or (f"{model.kind} models of the folders" if is_blind else None),
    )
