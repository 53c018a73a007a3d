"""turnout fit"""

import os
from collections.abc import Iterator
from pathlib import Path

import click

from proxy.cli.common import (
    Refusal,
    config_option,
    json_option,
    optional_config,
    print_json,
    print_table,
    read_gpus,
    run,
)
from proxy.config.flags import CONTEXT, LlamaFlags, read_llama_flags
from proxy.config.schema import Config, GpuSettings
from proxy.config.values import format_size, parse_tokens
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.modelfiles import fit_params
from proxy.modelfiles.folders import stem_of
from proxy.modelfiles.headers import SPLIT, Headers, Unusable
from proxy.modelfiles.memory import DRIVERS_SHARE, Estimator


def _tokens(context: click.Context, option: click.Parameter, value: str | None) -> int | None:
    try:
        return None if value is None else parse_tokens(value)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _estimator(flags: LlamaFlags) -> Estimator:
    headers = Headers().of(flags.files)
    for path, header in headers.items():
        if isinstance(header, Unusable):
            raise Refusal(printable(f"{path} cannot be sized: {header.why}"))
    estimator = Estimator.of(flags, headers, on_cards=True)
    if estimator is None or not estimator.model.is_servable:
        raise Refusal(printable(f"{flags.files[0]} is not a language model; name the model's file"))
    return estimator


def _on_each_card(config: Config, estimator: Estimator, need: int) -> Iterator[Json]:
    for name, card in read_gpus(config).cards():
        if card.free is None or card.total is None:
            continue
        settings = config.card(name) if name else GpuSettings.model_construct()
        kept = settings.reserve + settings.margin
        largest = estimator.largest_context(card.free - kept - DRIVERS_SHARE)
        yield {
            "name": name or card.pci or card.identity,
            "free_bytes": card.free,
            "total_bytes": card.total,
            "fits": need <= card.free - kept,
            "fits_when_empty": need <= card.total - kept,
            "largest_context": largest,
        }


def _print(answer: Json) -> None:
    kind, source = answer["kind"], answer["source"]
    click.echo(printable(f"{answer['name']} ({answer['architecture']}, {kind})"))
    click.echo(f"With a context of {answer['context']:,} tokens, going by {source}, it needs:")
    for label, key in (
        ("Weights", "weights"),
        ("KV cache", "kv"),
        ("Buffers", "buffers"),
        ("Total", "total"),
    ):
        click.echo(f"  {label:<10}{format_size(answer[f'{key}_bytes']):>10}")
    click.echo()
    if not answer["gpus"]:
        click.echo("No cards were found, so it would take that from main memory.")
        return
    print_table(
        ("CARD", "FREE", "TOTAL", "FITS", "LARGEST CONTEXT NOW"),
        (
            (
                *(each["name"], format_size(each["free_bytes"]), format_size(each["total_bytes"])),
                "yes" if each["fits"] else "once it is free" if each["fits_when_empty"] else "no",
                each["largest_context"],
            )
            for each in answer["gpus"]
        ),
    )


@click.command()
@click.argument("file")
@click.argument("flags", metavar="[-- LLAMA-SERVER FLAGS]", nargs=-1)
@click.option("--context", metavar="N", callback=_tokens, help="[default: what it was trained for]")
@config_option
@json_option
def fit(
    file: str, flags: tuple[str, ...], context: int | None, path: Path | None, as_json: bool
) -> None:
    """Show what a GGUF model needs, and on which cards it fits."""
    file = SPLIT.sub(r"-00001-of-\2", file)
    given = LlamaFlags(read_llama_flags(flags, os.environ))
    estimator = _estimator(LlamaFlags(given.values | {"--model": file, "--ctx-size": CONTEXT}))
    context = context or given.number("--ctx-size") or estimator.longest_window()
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
        "gpus": list(_on_each_card(optional_config(path), estimator, needs.total)),
    }
    (print_json if as_json else _print)(answer)
