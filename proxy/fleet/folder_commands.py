"""The command that starts one of a folder's models."""

from collections.abc import Mapping

from proxy.config.flags import CONTEXT, LlamaFlags, read_llama_flags, whole_cells
from proxy.config.schema import BackendSettings, FolderSettings
from proxy.modelfiles.folders import FolderModel, draft_type_of
from proxy.modelfiles.headers import Header, ModelKind, Unusable
from proxy.modelfiles.memory import AGENTS_WINDOW, Room, VramEstimator, grows_with_slots

# Such a model must take a whole input in one batch, whose buffers grow with it.
_LONGEST_EMBEDDED = 8192
_KIND_FLAGS = {
    ModelKind.CHAT: (),
    ModelKind.EMBEDDING: ("--embeddings",),
    ModelKind.RERANKING: ("--reranking",),
}
_SHORT = {"--model": "-m", "--ctx-size": "-c", "--batch-size": "-b", "--ubatch-size": "-ub"}


def command_for(folder: FolderSettings, model: FolderModel, header: Header) -> list[str]:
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


def window_flags(folder: FolderSettings, entry: BackendSettings, cap: int | None) -> list[str]:
    """These overrule a `-c` that the folder gives to all of its models."""
    own = read_llama_flags(entry.args or (), entry.env)
    flags = LlamaFlags(read_llama_flags(folder.command, folder.env) | own)
    if "--ctx-size" in own or "--ctx-size" not in flags.values:
        return []
    given = flags.context and flags.window(None)
    window = min(filter(None, (entry.context or given, cap)), default=None)
    return ["-c", str(whole_cells(window) * flags.pools)] if window and window != given else []


def draft_flags(
    model: FolderModel,
    flags: LlamaFlags,
    headers: Mapping[str, Header | Unusable],
    room: Room,
    cap: int | None,
) -> tuple[str, ...]:
    """A draft head makes replies faster, but must not cost the window that an agent needs."""
    if not model.draft or not flags.values.keys().isdisjoint(("--model-draft", "--spec-type")):
        return ()
    words = ("--model-draft", model.draft, "--spec-type", draft_type_of(model.draft) or "draft-mtp")
    with_it = LlamaFlags(flags.values | read_llama_flags(words, {}))
    estimator = VramEstimator.of(with_it, headers, on_cards=bool(room.cards))
    assert estimator is not None
    window = estimator.longest_window(min(cap or AGENTS_WINDOW, AGENTS_WINDOW))
    return words if estimator.at(window * flags.pools).total <= room.size else ()
