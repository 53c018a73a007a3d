"""turnout check"""

import shutil
from pathlib import Path

import click

from proxy.cli.common import (
    Refusal,
    check_tls,
    config_option,
    counted,
    probed,
    read_gpus,
    read_startup,
    run,
)
from proxy.cli.probe import try_models
from proxy.config.schema import Config
from proxy.config.values import file_path
from proxy.context.local_tokenizers import tokenizer_warnings
from proxy.core.log import printable
from proxy.fleet.fleet import unknown_limits
from proxy.fleet.health import State
from proxy.hosting.handover import vulkan_warning


async def _backend_warnings(config: Config) -> list[str]:
    backends = await probed(
        {n: s for n, s in config.backends.items() if s.enabled and not s.command}
    )
    warnings = [
        f"backend {name} cannot be started: `{s.command[0]}` is not a program on its PATH"
        for name, s in config.backends.items()
        if s.command and not shutil.which(file_path(s.command[0]), path=s.env.get("PATH"))
    ]
    on_vulkan = (n for n, s in config.backends.items() if "vulkan" in str(s.command).lower())
    warnings += filter(None, (vulkan_warning(name, config.backends[name]) for name in on_vulkan))
    for backend in backends:
        if backend.health.state is not State.UP:
            warnings.append(
                f"backend {backend.name} ({backend.peer.url}) cannot serve now: "
                f"{backend.health.reason}. It joins when it answers"
            )
        warnings += unknown_limits(backend)
    return warnings


@click.command()
@config_option
@click.option("--probe", is_flag=True, help="Also try each model, and say what to configure.")
def check(path: Path | None, probe: bool) -> None:
    """Validate a config file."""
    startup = read_startup(path)
    check_tls(startup)
    config = startup.config
    warnings = read_gpus(config).warnings() + tokenizer_warnings(config)
    for warning in warnings + run(_backend_warnings(config)):
        click.echo(f"warning: {printable(warning)}", err=True)
    backends = counted(len(config.backends), "backend")
    click.echo(f"{startup.path} is valid: {backends}, {counted(len(config.models), 'named model')}")
    if probe and not run(try_models(config)):
        raise Refusal("\nNot every model could be tried.")
