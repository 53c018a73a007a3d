"""One look at every model file that a config leads to. It blocks, so it belongs on a thread."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from proxy.config.flags import LlamaFlags, llama_flags, read_llama_flags
from proxy.config.schema import Config, FolderSettings, UsualFolder
from proxy.config.values import DAY, name_pattern
from proxy.modelfiles.folders import FolderModel, gguf_files, models_among, stem_of
from proxy.modelfiles.headers import Header, HeaderCache, ModelKind, Unusable
from proxy.modelfiles.names import Named, named

NO_MODEL_YET = "there is no model yet. Get one with: turnout pull OWNER/REPOSITORY"


@dataclass(frozen=True)
class Survey:
    models: dict[str, dict[str, FolderModel]] = field(default_factory=dict)  # by folder and name
    headers: dict[str, Header | Unusable] = field(default_factory=dict)  # by path
    warnings: list[str] = field(default_factory=list)
    with_llama_app: frozenset[str] = frozenset()  # the folders that need `llama serve`


class Surveyor:
    """Owns the headers that it has read, and the name that it has given to each file."""

    def __init__(self, names: Mapping[str, Named] | None = None) -> None:
        self._headers = HeaderCache()
        self.names = dict(names or {})  # They are kept by path.

    def survey(self, config: Config) -> Survey:
        in_folders = dict[str, list[str]]()
        warnings = list[str]()
        for folder in config.folders:
            is_usual = isinstance(folder, UsualFolder)
            if is_usual and not os.path.exists(folder.path):  # noqa: PTH110
                continue
            paths, unread = gguf_files(folder.path)
            patterns = [name_pattern(each.lower().removesuffix(".gguf")) for each in folder.exclude]
            stems = {path: stem_of(path).lower() for path in paths} if patterns else {}
            wanted = (p for p in paths if not any(x.fullmatch(stems[p]) for x in patterns))
            in_folders.setdefault(folder.path, list(wanted))
            warnings += unread
            warnings += (
                f"`exclude` has `{each}`, which matches no file in {folder.path}"
                for each, pattern in zip(folder.exclude, patterns, strict=True)
                if "*" not in each and not any(map(pattern.fullmatch, stems.values()))
            )
            if not paths and not unread and not is_usual:
                warnings.append(f"the folder {folder.path} has no GGUF file yet")
        if config.folders and not warnings and not any(in_folders.values()):
            warnings.append(NO_MODEL_YET)
        added = [each.command for each in config.folders]
        added += [each.args for each in config.backends.values() if each.args]
        commands = [LlamaFlags(read_llama_flags(each, {})) for each in added]
        commands += filter(None, map(llama_flags, config.backends.values()))
        files = [path for paths in in_folders.values() for path in paths]
        headers = self._headers.of([*files, *(path for each in commands for path in each.files)])
        warnings += (
            f"{path} is not served: {header.why}"
            for path in dict.fromkeys(files)
            if isinstance(header := headers[path], Unusable)
        )
        # Folders may overlap, and a link may lead to a file that has the same name.
        once: dict[tuple[str, str], tuple[str, FolderModel]] = {}
        fingerprints: dict[str, int] = {}
        for root, paths in in_folders.items():
            for model in models_among({path: headers[path] for path in paths}):
                header = headers[model.path]
                assert isinstance(header, Header)
                warnings += _doubts_about(model, header)
                if model.kind is not ModelKind.RERANKING or not header.why_it_cannot_rank():
                    once.setdefault(
                        (os.path.realpath(model.path), stem_of(model.path)), (root, model)
                    )
                    fingerprints[model.path] = header.fingerprint
        present = {model.path: fingerprints[model.path] for _, model in once.values()}
        self.names = names = named(
            present, self.names, config.own_backends, int(time.time()) // DAY
        )
        models: dict[str, dict[str, FolderModel]] = {root: {} for root in in_folders}
        for root, model in once.values():
            models[root][names[model.path].name] = model
        with_app = frozenset(each.path for each in config.folders if _has_only_the_app(each))
        return Survey(models, headers, list(dict.fromkeys(warnings)), with_app)


def _doubts_about(model: FolderModel, header: Header) -> Iterator[str]:
    if model.kind is ModelKind.RERANKING and (why := header.why_it_cannot_rank()):
        yield f"{model.path} is not served: {why}"
    if model.kind is ModelKind.EMBEDDING and (pooling := header.guessed_pooling):
        yield (
            f"{model.path} does not say how its vectors are pooled, so it gets `--pooling "
            f"{pooling}`, as most models of its kind need. The folder's `command` can name another"
        )


def _has_only_the_app(folder: FolderSettings) -> bool:
    """llama.cpp's own installer gives only the program `llama`."""
    path = folder.env.get("PATH")
    is_missing = folder.command[0] == "llama-server" and not shutil.which("llama-server", path=path)
    return is_missing and bool(shutil.which("llama", path=path))
