"""turnout init and turnout schema"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import click

from proxy.cli.common import (
    DEFAULT_CONFIG,
    Refusal,
    config_option,
    counted,
    print_json,
    probed,
    read_gpus,
    run,
)
from proxy.config.json_schema import json_schema
from proxy.config.loading import config_for_urls
from proxy.config.problems import ConfigError
from proxy.config.schema import Config
from proxy.config.values import format_size
from proxy.core.log import printable
from proxy.fleet.backend import Backend
from proxy.fleet.health import State
from proxy.gpus.cards import Card

# llama.cpp, vLLM, SGLang, Ollama and LM Studio.
_USUAL_URLS = tuple(f"http://127.0.0.1:{port}" for port in (8080, 8000, 30000, 11434, 1234))
_MOST_MODELS_NAMED = 8

_HEAD = """\
# Turnout's config. Save it and it applies; `turnout check --probe` says what to add.
listen: 127.0.0.1:4000
"""
_TAIL = """
# Every model that a backend lists is served under its own name.
# Add an entry to rename one, spread it over several backends, or cap it.
models:
  # chat:
  #   backends: [{names}]
  #   aliases: [gpt-4o]
  #   context: 32K
  #   reasoning: hide

# Once there is a client, a key is required. Add one before you listen beyond 127.0.0.1.
clients:
  # hermes: {{api_key: "${{HERMES_KEY}}"}}
"""


def _is_model_server(backend: Backend) -> bool:
    """Plenty of other programs use these ports."""
    is_known = backend.facts.models or backend.engine.name != "openai"
    return backend.state is State.LOADING or (backend.state is State.UP and bool(is_known))


def _names(backends: list[Backend]) -> list[str]:
    kinds = [b.engine.name if b.engine.name != "openai" else "server" for b in backends]
    return [
        kind if kinds.count(kind) == 1 else f"{kind}-{kinds[: n + 1].count(kind)}"
        for n, kind in enumerate(kinds)
    ]


def _summary(backend: Backend) -> str:
    if backend.state is not State.UP:
        return f"not serving now: {backend.health.reason}"
    models = list(backend.facts.models)
    more = len(models) - _MOST_MODELS_NAMED
    listed = ", ".join(models[:_MOST_MODELS_NAMED]) + (f" and {more} more" if more > 0 else "")
    return printable(f"serves {listed or 'no listed model'}")


def _card_lines(cards: list[Card]) -> Iterator[str]:
    if cards:
        yield "\n# Names for this machine's cards. Rename them as you like.\ngpus:"
    for number, card in enumerate(cards, 1):
        identity = f"uuid: {card.uuid}" if card.uuid else f'pci: "{card.pci}"'
        size = f", {format_size(card.total)}" if card.total else ""
        about = printable(card.product or card.vendor) + size
        yield f"  {card.vendor}-{number}: {{{identity}}}  # {about}"


def _backend_lines(name: str, backend: Backend, cards: list[Card]) -> Iterator[str]:
    url, up = backend.settings.url, backend.state is State.UP
    yield f"  {name}:  # {_summary(backend)}"
    yield f"    url: {url if re.fullmatch(r'[a-z0-9:/.-]+', url) else json.dumps(url)}"
    yield "    enabled: true"
    if "api_key" in backend.health.reason:
        yield '    # api_key: "${SERVER_KEY}"'
    if cards:
        yield f"    # gpus: [{cards[0].vendor}-1]  # the cards that it uses, to route by free VRAM"
    if up and not backend.reports_window:
        yield "    # context: 32K  # it reports no window; set this to have prompts capped"
    if up and not backend.reports_slots:
        yield "    # slots: 2  # how many requests it takes at a time; the rest queue fairly"


def _config_text(backends: list[Backend], cards: list[Card]) -> str:
    names = _names(backends)
    lines = [_HEAD.rstrip(), *_card_lines(cards), "\nbackends:"]
    for name, backend in zip(names, backends, strict=True):
        lines += _backend_lines(name, backend, cards)
    return "\n".join([*lines, _TAIL.format(names=", ".join(names))])


@click.command()
@click.argument("urls", metavar="[URL]...", nargs=-1)
@config_option
def init(urls: tuple[str, ...], path: Path | None) -> None:
    """Look at these servers, or the usual local ports, and write a config file."""
    path = path or DEFAULT_CONFIG
    if path.exists():
        raise Refusal(f"{path} exists already. Move it away, or name another file with -c FILE")
    if local := next((url for url in urls if os.path.exists(url)), None):  # noqa: PTH110
        raise Refusal(
            f"{printable(local)} is a file or folder. Start a server on your models, and give "
            "its address: turnout init http://127.0.0.1:8080"
        )
    try:
        backends = run(probed(config_for_urls(urls or _USUAL_URLS, "init").backends))
    except ConfigError as error:
        raise Refusal(str(error)) from None
    backends = [backend for backend in backends if urls or _is_model_server(backend)]
    if not backends:
        raise Refusal(
            f"no model server answers at {', '.join(_USUAL_URLS)}.\n"
            "Start one, or give its address: turnout init http://HOST:PORT"
        )
    cards = [card for _, card in read_gpus(Config()).cards() if card.uuid or card.pci]
    try:
        path.touch(0o600, exist_ok=False)  # it is where keys will go
        try:
            path.write_text(_config_text(backends, cards), encoding="utf-8")
        except OSError:
            path.unlink()  # or half a file would block the next try
            raise
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}") from None
    for name, backend in zip(_names(backends), backends, strict=True):
        click.echo(f"{name} at {backend.peer.url}: {_summary(backend)}")
    flag = "" if path == DEFAULT_CONFIG else f" -c {path}"
    found = f"{counted(len(backends), 'backend')} and {counted(len(cards), 'card')}"
    click.echo(f"Wrote {path} with {found}. Next: turnout serve{flag}")


@click.command()
def schema() -> None:
    """Print the JSON Schema of the config file, for editors."""
    print_json(json_schema())
