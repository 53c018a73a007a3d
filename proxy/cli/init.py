"""turnout init and turnout schema"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import click

from proxy.cli.common import (
    DEFAULT_CONFIG,
    CommandError,
    config_option,
    counted,
    folder_option,
    print_json,
    run,
)
from proxy.cli.inspection import probed, read_gpus
from proxy.cli.llama_swap.files import convert, lines_of
from proxy.config.json_schema import json_schema
from proxy.config.loader import Startup, config_for
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.values import file_path, format_size
from proxy.core.addresses import ip_address, is_loopback
from proxy.core.log import printable
from proxy.fleet.backend import Backend
from proxy.fleet.health import State
from proxy.gpus.cards import Card
from proxy.modelfiles.folders import gguf_files, usual_folders
from proxy.modelfiles.survey import Surveyor
from proxy.reload.config_warnings import about_starts

# These are the ports of llama.cpp's older and newer builds, vLLM, SGLang, Ollama and LM Studio.
_USUAL_PORTS = (8080, 9931, 8000, 30000, 11434, 1234)
_USUAL_URLS = tuple(f"http://127.0.0.1:{port}" for port in _USUAL_PORTS)
_MOST_MODELS_NAMED = 8

_HEAD = """\
# Turnout's config. Save it and it applies; `turnout check --probe` says what to add.
listen: 127.0.0.1:4000"""
_TAIL = """
# Every model that a backend lists is served under its own name.
# Add an entry to rename one, spread it over several backends, or cap it.
models:
  # chat:
  #   backends: [{names}]
  #   aliases: [gpt-4o]
  #   context: 32K
  #   reasoning: hide

# Once there is a client, a key is required. Add one before you listen beyond 127.0.0.1,
# with `turnout key add NAME` or by hand.
clients:
  # hermes: {{api_key: "${{file:hermes.key}}"}}
"""


def _is_model_server(backend: Backend) -> bool:
    """Plenty of other programs use these ports."""
    is_known = backend.facts.models or backend.engine.name != "openai"
    return backend.state is State.LOADING or (backend.state is State.UP and bool(is_known))


def _is_elsewhere(backend: Backend) -> bool:
    return not is_loopback(urlsplit(backend.peer.url).hostname or "")


def _may_be_a_turnout(backend: Backend) -> bool:
    """One that wants a key, or is asleep, has not shown what it is."""
    return backend.engine.is_turnout or (backend.state is State.DOWN and _is_elsewhere(backend))


def _kind(backend: Backend) -> str:
    """Another Turnout is named after its machine."""
    if not _may_be_a_turnout(backend):
        return backend.engine.name if backend.engine.name != "openai" else "server"
    host = urlsplit(backend.peer.url).hostname or ""
    label = host.partition(".")[0]
    is_a_name = _is_elsewhere(backend) and not ip_address(host)
    return label if is_a_name and re.fullmatch("[a-z][a-z0-9_-]*", label) else "machine"


def _variable(name: str) -> str:
    return name.upper().replace("-", "_")


def _names(backends: list[Backend]) -> list[str]:
    kinds = list(map(_kind, backends))
    return [
        kind if kinds.count(kind) == 1 else f"{kind}-{kinds[: n + 1].count(kind)}"
        for n, kind in enumerate(kinds)
    ]


def _summary(backend: Backend) -> str:
    if backend.state is not State.UP:
        if backend.health.wants_a_key:
            return "it wants a key, so fill in its `api_key`"
        return f"not serving now: {backend.health.reason}"
    return printable(f"serves {_some_of(list(backend.facts.models)) or 'no listed model'}")


def _some_of(models: list[str]) -> str:
    more = len(models) - _MOST_MODELS_NAMED
    return ", ".join(models[:_MOST_MODELS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _card_lines(cards: list[Card]) -> Iterator[str]:
    if cards:
        yield "\n# Names for this machine's cards. Rename them as you like.\ngpus:"
    for number, card in enumerate(cards, 1):
        identity = f"uuid: {card.uuid}" if card.uuid else f'pci: "{card.pci}"'
        size = f", {format_size(card.total)}" if card.total else ""
        about = printable(card.product or card.vendor) + size
        yield f"  {card.vendor}-{number}: {{{identity}}}  # {about}"


def _backend_lines(name: str, backend: Backend, cards: list[Card]) -> Iterator[str]:
    url = backend.settings.url
    up = backend.state is State.UP
    yield f"  {name}:  # {_summary(backend)}"
    yield f"    url: {url if re.fullmatch(r'[a-z0-9:/.-]+', url) else json.dumps(url)}"
    yield "    enabled: true"
    if backend.health.wants_a_key:
        how = "; a Turnout makes one with `turnout key add front`" * _may_be_a_turnout(backend)
        yield f'    # api_key: "${{{_variable(name)}_KEY}}"  # its key{how}'
    if _may_be_a_turnout(backend) or backend.health.wants_a_key:
        key = f"{_variable(name)}_ADMIN_KEY"
        yield f'    # admin_key: "${{{key}}}"  # for another Turnout, to unload and read logs'
    if _is_elsewhere(backend):
        yield "    # wake: 02:00:00:aa:bb:cc  # its machine's MAC address, if that sleeps"
    elif cards and not backend.engine.is_turnout:
        yield f"    # gpus: [{cards[0].vendor}-1]  # the cards that it uses, to route by free VRAM"
    if up and not backend.reports_window:
        yield "    # context: 32K  # it reports no window; set this to have prompts capped"
    if up and not backend.reports_slots:
        yield "    # slots: 2  # how many requests it takes at a time; the rest queue fairly"


def _folder_lines(folders: Iterable[str]) -> Iterator[str]:
    yield "\n# Each GGUF model below these is served under its file's name, and started on demand."
    yield "folders:"
    for folder in folders:
        path = Path(os.path.abspath(file_path(folder)))  # noqa: PTH100
        short = f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else path
        yield f"  - path: {json.dumps(str(short).replace('${', '$${'), ensure_ascii=False)}"
        yield "    # context: 32K  # by default, the largest window that fits"
        yield "    # command: llama-server --jinja  # Turnout adds the model, window and port"


def _config_lines(
    backends: list[Backend], folders: Sequence[str], models: list[str], cards: list[Card]
) -> Iterator[str]:
    names = _names(backends)
    yield from ["\nbackends:"] * bool(backends)
    for name, backend in zip(names, backends, strict=True):
        yield from _backend_lines(name, backend, cards)
    yield from _folder_lines(folders) if folders else ()
    yield _TAIL.format(names=printable(", ".join(names or models[:1]))).rstrip()


def _write(path: Path, lines: Iterable[str]) -> None:
    try:
        content = "".join(f"{line}\n" for line in lines).encode()
    except UnicodeEncodeError:
        raise CommandError("a folder's name is not valid UTF-8; rename it, or link to it") from None
    try:
        path.touch(0o600, exist_ok=False)  # It is where keys will go.
        try:
            path.write_bytes(content)
        except OSError:
            path.unlink()  # Half a file would block the next try.
            raise
    except OSError as error:
        raise CommandError(f"{path} cannot be written: {error.strerror}") from None


def _surveyed(folders: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
    """The models in each, and warnings."""
    config = config_for((), folders, "init")
    survey = Surveyor().survey(config)
    warnings = [*survey.warnings, *about_starts(config, survey)]
    return {folder: list(models) for folder, models in survey.models.items()}, warnings


def _from_what_is_here(
    path: Path, urls: Sequence[str], folders: Sequence[str], cards: list[Card]
) -> str:
    is_a_search = not urls and not folders
    backends = []
    if urls or is_a_search:
        backends = run(probed(config_for(urls or _USUAL_URLS, source="init").backends))
        backends = [backend for backend in backends if urls or _is_model_server(backend)]
    if is_a_search and not backends:
        folders = [each for each in map(str, usual_folders()) if gguf_files(each)[0]]
    found, warnings = _surveyed(folders) if folders else ({}, [])
    if not backends and not found:
        raise CommandError(
            f"no model server answers at {', '.join(_USUAL_URLS)}, and the usual folders hold no "
            "GGUF file.\nGet a model, or name your models' folder or a server's address:\n"
            "  turnout pull OWNER/REPOSITORY\n"
            "  turnout init --folder DIR\n  turnout init http://HOST:PORT"
        )
    models = [name for names in found.values() for name in names]
    _write(path, [_HEAD, *_card_lines(cards), *_config_lines(backends, folders, models, cards)])
    for name, backend in zip(_names(backends), backends, strict=True):
        click.echo(f"{name} at {backend.peer.url}: {_summary(backend)}")
    for folder, names in found.items():
        click.echo(printable(f"{folder} holds {_some_of(names) or 'no model yet'}"))
    for warning in warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    return counted(len(backends) + len(models), "backend")


def _from_llama_swap(path: Path, source: Path, cards: list[Card]) -> str:
    conversion = convert(source)
    top, *rest = lines_of(conversion)
    head = _HEAD.rpartition("\n")[0] if "listen" in conversion.top else _HEAD
    _write(path, [head, top, *_card_lines(cards), *rest])
    if conversion.lost:
        click.echo("These were not carried over, as the file also says:")
    for each in dict.fromkeys(conversion.lost):
        click.echo(printable(f"  {each}"))
    try:
        Startup.from_file(path)
    except ConfigError as error:  # The cause may be a variable that is not set in this shell.
        click.echo("\n".join(f"warning: {line}" for line in error.lines), err=True)
    return counted(len(conversion.backends), "backend")


@click.command()
@click.argument("urls", metavar="[URL]...", nargs=-1)
@folder_option
@click.option(
    "--from",
    "source",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Convert this config of llama-swap.",
)
@config_option
def init(
    urls: tuple[str, ...], folders: tuple[str, ...], source: Path | None, path: Path | None
) -> None:
    """Write a config file for these servers and folders, or for those in the usual places."""
    path = path or DEFAULT_CONFIG
    if source and (urls or folders):
        raise click.UsageError("give either --from or servers and folders, not both")
    if path.exists():
        raise CommandError(
            f"{path} exists already. Move it away, or name another file with -c FILE"
        )
    if local := next((url for url in urls if os.path.exists(url)), None):  # noqa: PTH110
        flag = "--from" if local.endswith((".yaml", ".yml")) else "--folder"
        shown = printable(shlex.quote(local))
        raise CommandError(
            f"{shown} is a file or folder. Give it like this: turnout init {flag} {shown}"
        )
    cards = [card for _, card in read_gpus(Config()).cards() if card.uuid or card.pci]
    try:
        if source:
            written = _from_llama_swap(path, source, cards)
        else:
            written = _from_what_is_here(path, urls, folders, cards)
    except ConfigError as error:
        raise CommandError(str(error)) from None
    flag = "" if path == DEFAULT_CONFIG else f" -c {path}"
    found = f"{written} and {counted(len(cards), 'card')}"
    click.echo(f"Wrote {path} with {found}. Next: turnout serve{flag}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of the config file, for editors."""
    print_json(json_schema())
