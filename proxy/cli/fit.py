"""turnout fit"""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import click

from proxy.cli.common import (
    CommandError,
    config_option,
    json_option,
    optional_config,
    print_json,
    print_table,
    run,
)
from proxy.cli.inspection import read_gpus
from proxy.cli.setup import usual_startup
from proxy.config.flags import CONTEXT, LlamaFlags, llama_flags, read_llama_flags
from proxy.config.schema import Config, GpuSettings
from proxy.config.values import did_you_mean, format_size, parse_tokens
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.fleet.folder_backends import with_folder_backends
from proxy.gpus.cards import Card
from proxy.modelfiles import fit_params
from proxy.modelfiles.folders import gguf_files, stem_of
from proxy.modelfiles.headers import HeaderCache, Unusable, parts_of
from proxy.modelfiles.memory import BYTES_FOR_32_VALUES, DRIVERS_SHARE, VramEstimator
from proxy.modelfiles.survey import Survey, Surveyor


def _tokens(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_tokens(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _flags_for(asked: str, config: Config) -> dict[str, str]:
    """Returns the flags that load this file, or else the backend or folder's model of that name."""
    if os.path.isdir(asked):  # noqa: PTH112
        example = next((f", such as {path}" for path in gguf_files(asked)[0]), "")
        raise CommandError(printable(f"{asked} is a folder; name one GGUF file{example}"))
    if os.path.exists(asked) or asked.lower().endswith(".gguf"):  # noqa: PTH110
        return {"--model": parts_of(asked)[0]}
    if not config.backends and not config.folders:
        config = usual_startup().config
    backends = with_folder_backends(
        config, Surveyor().survey(config), (), datetime.now(UTC)
    ).backends
    flags = {name: llama_flags(each) for name, each in backends.items()}
    known = {name: each.values for name, each in flags.items() if each and "--model" in each.values}
    if asked not in known:
        fix = did_you_mean(asked, known) if known else "name a GGUF file"
        raise CommandError(
            printable(f"`{asked}` is no file, and no llama-server in the config; {fix}")
        )
    return dict(known[asked])


def _estimator(flags: LlamaFlags, *, on_cards: bool) -> VramEstimator:
    for kind in filter(None, (flags.values.get(f"--cache-type-{each}") for each in "kv")):
        if kind not in BYTES_FOR_32_VALUES:
            raise CommandError(
                printable(f"`{kind}` is no cache type; {did_you_mean(kind, BYTES_FOR_32_VALUES)}")
            )
    headers = HeaderCache().of(flags.files)
    for path, header in headers.items():
        if isinstance(header, Unusable):
            raise CommandError(printable(f"{path} cannot be sized: {header.why}"))
    estimator = VramEstimator.of(flags, headers, on_cards=on_cards)
    if estimator is None or not estimator.model.is_servable:
        raise CommandError(
            printable(f"{flags.files[0]} is not a language model; name the model's file")
        )
    return estimator


def _on_each_card(
    config: Config, cards: list[tuple[str | None, Card]], estimator: VramEstimator, need: int
) -> Iterator[Json]:
    for name, card in cards:
        if card.free is None or card.total is None:
            continue
        settings = config.card(name) if name else GpuSettings.model_construct()
        kept = settings.reserve + settings.margin
        largest = estimator.largest_context(card.free - kept - DRIVERS_SHARE)
        yield {
            "name": name or card.pci or card.identity,
            "enabled": settings.enabled,
            "free_bytes": card.free,
            "total_bytes": card.total,
            "fits": need <= card.free - kept,
            "fits_when_empty": need <= card.total - kept,
            "largest_context": largest,
        }


def _verdict(card: Json) -> str:
    verdict = "yes" if card["fits"] else "once it is free" if card["fits_when_empty"] else "no"
    return verdict if card["enabled"] else f"{verdict} (disabled)"


def _print(answer: Json) -> None:
    kind = answer["kind"]
    source = answer["source"]
    click.echo(printable(f"{answer['name']} ({answer['architecture']}, {kind})"))
    click.echo(f"With a context of {answer['context']:,} tokens, going by {source}, it needs:")
    for label, key in (
        ("Weights", "weights"),
        ("KV cache", "kv"),
        ("Buffers", "buffers"),
        ("Total", "total"),
    ):
        click.echo(f"  {label:<10}{format_size(answer[f'{key}_bytes']):>10}")
    if repacked := answer["repacked_bytes"]:
        click.echo(f"The buffers hold {format_size(repacked)} of weights, repacked for this CPU.")
    click.echo()
    if not answer["gpus"]:
        click.echo("No cards were found, so it would take that from main memory.")
        return
    print_table(
        ("CARD", "FREE", "TOTAL", "FITS", "LARGEST CONTEXT NOW"),
        (
            (
                *(each["name"], format_size(each["free_bytes"]), format_size(each["total_bytes"])),
                _verdict(each),
                each["largest_context"],
            )
            for each in answer["gpus"]
        ),
    )


@click.command()
@click.argument("model", metavar="FILE|BACKEND")
@click.argument("flags", metavar="[-- LLAMA-SERVER FLAGS]", nargs=-1)
@click.option(
    "--context",
    metavar="N",
    callback=_tokens,
    help="The window.  [default: what it was trained for]",
)
@config_option
@json_option
def fit(
    model: str, flags: tuple[str, ...], context: int | None, path: Path | None, as_json: bool
) -> None:
    """Show what a GGUF model needs, and on which cards it fits."""
    if path and not path.exists():
        raise CommandError(
            printable(f"there is no config file {path}. Give the window with --context, ")
            + "and flags for llama-server after `--`"
        )
    config = optional_config(path)
    own = _flags_for(model, config)
    file = own["--model"]
    given = LlamaFlags(read_llama_flags((), os.environ) | own | read_llama_flags(flags, {}))
    # This applies each `disabled_until`.
    config = with_folder_backends(config, Survey(), (), datetime.now(UTC))
    cards = [(name, card) for name, card in read_gpus(config).cards() if card.total]
    open_ended = LlamaFlags(given.values | {"--model": file, "--ctx-size": CONTEXT})
    estimator = _estimator(open_ended, on_cards=bool(cards))
    context = context or given.number("--ctx-size") or estimator.longest_window()
    trained = estimator.model.trained_window
    if trained and context > trained * given.pools and not given.is_stretched:
        click.echo(f"warning: this model was trained for only {trained:,} tokens", err=True)
    estimator = run(fit_params.corrected(estimator, context, os.environ)) or estimator
    if not estimator.is_sound:
        click.echo(
            f"warning: -ot is left out, since {fit_params.PROGRAM} is needed for it", err=True
        )
    needs = estimator.at(context)
    answer = {
        "name": stem_of(file),
        "architecture": estimator.model.architecture,
        "kind": estimator.model.kind(stem_of(file)),
        "context": context,
        "trained_context": estimator.model.trained_window,
        "source": fit_params.PROGRAM if estimator.corrections else "its header",
        **{f"{name}_bytes": size for name, size in needs._asdict().items()},
        "total_bytes": needs.total,
        "repacked_bytes": estimator.repacked,
        "gpus": list(_on_each_card(config, cards, estimator, needs.total)),
    }
    (print_json if as_json else _print)(answer)
