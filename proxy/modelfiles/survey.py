"""One look at every model file that a config leads to. It blocks, so it belongs on a thread."""

import os
from dataclasses import dataclass, field

from proxy.config.flags import llama_flags
from proxy.config.schema import Config
from proxy.config.values import name_pattern
from proxy.modelfiles.folders import FolderModel, gguf_files, models_among, named, stem_of
from proxy.modelfiles.headers import Header, Headers, Unusable


@dataclass(frozen=True)
class Survey:
    models: dict[str, dict[str, FolderModel]] = field(default_factory=dict)  # by folder and name
    headers: dict[str, Header | Unusable] = field(default_factory=dict)  # by path
    warnings: list[str] = field(default_factory=list)


class Surveyor:
    def __init__(self) -> None:
        self._headers = Headers()
        self.names: dict[str, str] = {}  # by path

    def survey(self, config: Config) -> Survey:
        in_folders, warnings = dict[str, list[str]](), list[str]()
        for folder in config.folders:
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
            if not paths and not unread:
                warnings.append(f"the folder {folder.path} has no GGUF file yet")
        commands = filter(None, map(llama_flags, config.backends.values()))
        files = [path for paths in in_folders.values() for path in paths]
        headers = self._headers.of([*files, *(path for each in commands for path in each.files)])
        warnings += (
            f"{path} is not served: {header.why}"
            for path in dict.fromkeys(files)
            if isinstance(header := headers[path], Unusable)
        )
        # Folders may overlap, and a link may lead to a file that has the same name.
        once: dict[tuple[str, str], tuple[str, FolderModel]] = {}
        for root, paths in in_folders.items():
            for model in models_among({path: headers[path] for path in paths}):
                once.setdefault((os.path.realpath(model.path), stem_of(model.path)), (root, model))
        self.names = named((m.path for _, m in once.values()), self.names, config.backends)
        models: dict[str, dict[str, FolderModel]] = {root: {} for root in in_folders}
        for root, model in once.values():
            models[root][self.names[model.path]] = model
        return Survey(models, headers, warnings)
