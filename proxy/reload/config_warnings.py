"""Warnings about a config that is valid, but will not do what its author is likely to expect."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from proxy.config.flags import (
    INSTALLING_LLAMA_SERVER,
    is_llama_server,
    known_flags_among,
    llama_flags,
    share_of_vllm,
)
from proxy.config.profiles import amended_in, folder_paths_in
from proxy.config.schema import BackendSettings, Config, FolderSettings
from proxy.config.values import did_you_mean, file_path, format_size
from proxy.fleet.catalog import Catalog
from proxy.gpus.monitor import GpuMonitor
from proxy.modelfiles.headers import MISSING, Unusable
from proxy.modelfiles.survey import Survey

_MOST_NAMES_SHOWN = 10


def about_starts(file: Config, survey: Survey) -> Iterator[str]:
    """It looks at the disk, so it blocks."""
    for folder in file.folders:
        if folder.path not in survey.with_llama_app and (missing := _missing_program(folder)):
            yield f"the models in {folder.path} cannot be started: {missing}"
    if file.folders or any(map(llama_flags, file.backends.values())):
        yield from _about_llama_config_files()
    for profile, overlay in file.profiles.items():
        for path in folder_paths_in(overlay):
            if profile != file.profile and not os.path.exists(file_path(path)):  # noqa: PTH110
                yield f"the profile {profile} names the folder {path}, which does not exist"
    for name, backend in file.backends.items():
        if missing := _missing_program(backend):
            yield f"backend {name} cannot be started: {missing}"
        program = backend.wake.command[0] if backend.wake and backend.wake.command else None
        if program and not shutil.which(file_path(program)):
            yield f"backend {name} cannot be woken: `{program}` is not a program on the PATH"
        flags = llama_flags(backend)
        # A container or a script has files of its own.
        runs_it_directly = flags and flags.program == (backend.command or [""])[0]
        files = flags.files if flags and runs_it_directly else ()
        for path in files:
            if isinstance(header := survey.headers.get(path), Unusable):
                why = "does not exist" if header is MISSING else f"is unusable: {header.why}"
                yield f"backend {name} cannot be started: its file {path} {why}"
    in_folders = [name for models in survey.models.values() for name in models]
    known = [*file.own_backends, *in_folders]
    of_profiles = (name for overlay in file.profiles.values() for name in amended_in(overlay))
    for name in sorted({*file.backends, *of_profiles}.difference(known)):
        yield (
            f"backend {name} has no `url` or `command`, and is no model in the folders, so its "
            f"settings do nothing; {did_you_mean(name, known)}"
        )
    for name, model in file.models.items():
        for entry in (entry for entry in model.backends if entry.backend not in known):
            yield (
                f"model {name} uses `{entry.backend}`, which is no backend and no file in the "
                f"folders; {did_you_mean(entry.backend, known)}"
            )


def _about_llama_config_files() -> Iterator[str]:
    """Only later builds read these, so Turnout cannot tell whether they apply."""
    for folder in (Path("/etc/llama.cpp"), platformdirs.user_config_path("llama.cpp")):
        with contextlib.suppress(OSError):
            text = (path := folder / "config.ini").read_text(errors="replace")
            if names := known_flags_among(
                re.findall(r"^[ \t]*([\w-]+)[ \t]*=", text, re.MULTILINE)
            ):
                yield (
                    f"{path} sets {', '.join(names)}, which Turnout does not read there, so it may "
                    "misjudge a model's window or memory. Put them in the `command` too"
                )


def _missing_program(settings: BackendSettings | FolderSettings) -> str | None:
    if not settings.command:
        return None
    program = settings.command[0]
    if shutil.which(file_path(program), path=settings.env.get("PATH")):
        return None
    fix = f". {INSTALLING_LLAMA_SERVER}" if is_llama_server(program) else ""
    return f"`{program}` is not a program on its PATH{fix}"


def about_sizes(config: Config, gpus: GpuMonitor) -> Iterator[str]:
    entries = (entry for model in config.models.values() for entry in model.backends)
    sizes = [(name, each.vram) for name, each in config.backends.items()]
    sizes += [(e.backend, e.vram) for e in entries if e.backend in config.backends]
    for name, vram in dict.fromkeys(sizes):
        backend = config.backends[name]
        cards = [(each, gpus.find(each)) for each in map(config.card, backend.cards)]
        rooms = sorted(c.total - s.reserve - s.margin for s, c in cards if c and c.total)
        share = min(
            (int(share_of_vllm(backend) * c.total) for _, c in cards if c and c.total), default=0
        )
        if vram and vram < share:
            yield (
                f"backend {name} has a vram of {format_size(vram)}, but vLLM starts only with "
                f"{format_size(share)} free. Lower its --gpu-memory-utilization to share the card"
            )
        is_known = vram and rooms and len(rooms) == len(cards)
        if vram and is_known and vram > (room := rooms[-backend.card_count]):
            yield (
                f"no card can ever hold backend {name}: its vram is {format_size(vram)}, but "
                f"only {format_size(max(room, 0))} is left after the card's `reserve` and `margin`"
            )


def about_the_cluster(file: Config) -> Iterator[str]:
    own = [f"backend {name}" for name, each in file.backends.items() if each.command]
    own += [f"the folder {folder.path}" for folder in file.folders]
    if file.cluster and own:
        yield (
            f"servers that Turnout starts belong to one replica ({', '.join(own)}): each replica "
            "starts its own and shares none of their slots. Keep them in one replica's config"
        )
    for name in (name for name, each in file.backends.items() if each.sleep and file.cluster):
        yield (
            f"one replica could put backend {name} to sleep while another is using it; "
            "remove its `sleep`, or keep it in one replica's config"
        )


def about_keys(file: Config) -> Iterator[str]:
    keys = {f"client {name}": each.api_key or () for name, each in file.clients.items()}
    keys |= {"the admin": (file.admin_key or "",), "the viewer": (file.viewer_key or "",)}
    for holder, own in keys.items():
        if any(re.fullmatch(r"\$[A-Z_][A-Z_0-9]*|\$?file:.*", key) for key in own):
            yield (
                f"a key of {holder} looks like a reference, but that very text is the key. "
                "Write ${NAME} or ${file:PATH}"
            )


def about_clients(catalog: Catalog) -> Iterator[str]:
    for name, client in catalog.config.clients.items():
        for entry in client.models or ():
            alone = client.model_copy(update={"models": (entry,)})
            if not any(model.is_open_to(alone) for model in catalog.models.values()):
                fix = did_you_mean(entry, catalog.names)
                yield f"client {name} may use `{entry}`, which matches no model; {fix}"


def hidden_names(catalog: Catalog) -> Iterator[str]:
    """Warns of names that an entry takes over, though it seems to be meant as one more name."""
    sharing = {t.backend for m in catalog.models.values() if len(m.targets) > 1 for t in m.targets}
    for model in catalog.models.values():
        for target in model.targets:
            backend = target.backend
            own = backend.name if backend.settings.command else target.upstream_name
            if own in model.name and backend not in sharing and catalog.find(own) is None:
                yield own


def about_vanished(names: list[str], catalog: Catalog) -> Iterator[str]:
    others = []
    for name in dict.fromkeys(names):
        users = (
            (model, target)
            for model in catalog.models.values()
            for target in model.targets
            if name in (target.backend.name, target.upstream_name)
        )
        if user := next(users, None):
            yield (
                f"`{name}` is no longer served, because the model `{user[0].name}` uses it. To "
                f"keep it, add `{name}: {{backends: [{user[1].backend.name}]}}` under `models`"
            )
        else:
            others.append(f"`{name}`")
    if others:
        more = len(others) - _MOST_NAMES_SHOWN
        listed = ", ".join(others[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
        yield f"{listed} {'is' if len(others) == 1 else 'are'} no longer served"
