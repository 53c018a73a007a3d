"""turnout check"""

import contextlib
from pathlib import Path

import click

from proxy.admin.machines import wrong_admin_key
from proxy.cli.common import DEFAULT_CONFIG, CommandError, check_needs, counted, read_startup, run
from proxy.cli.inspection import probed, read_gpus, with_wrong_admin_keys
from proxy.cli.remote import NoAnswer, RunningProxy, proxy_options
from proxy.cluster.valkey import Valkey
from proxy.config.schema import Config
from proxy.context.local_tokenizers import tokenizer_warnings
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import resolve
from proxy.fleet.dns_backends import Addresses, followed_names, look_up
from proxy.fleet.fleet import unknown_limits
from proxy.fleet.health import State
from proxy.hosting.gpu_env import vulkan_warning
from proxy.modelfiles.survey import Surveyor
from proxy.reload import config_warnings
from proxy.reload.effective_config import ResolvedConfig, resolve_config, survey_of


def _backend_warnings(resolved: ResolvedConfig, backends: list[Backend]) -> list[str]:
    sections = resolved.config.backends
    on_vulkan = (n for n, s in sections.items() if "vulkan" in str(s.command).lower())
    warnings = list(filter(None, (vulkan_warning(name, sections[name]) for name in on_vulkan)))
    for backend in filter(_is_asked, backends):
        if backend.is_away:
            warnings.append(
                f"backend {backend.name} ({backend.peer.url}) does not answer: "
                f"{backend.health.reason}. That is right if its machine is asleep"
            )
        elif backend.health.state is not State.UP:
            warnings.append(
                f"backend {backend.name} ({backend.peer.url}) cannot serve now: "
                f"{backend.health.reason}. It joins when it answers"
            )
        warnings += unknown_limits(backend)
    return warnings + list(map(wrong_admin_key, run(with_wrong_admin_keys(backends))))


def _is_asked(backend: Backend) -> bool:
    return backend.enabled and not backend.settings.command


def _name_warnings(
    resolved: ResolvedConfig, backends: list[Backend], status: Json | None
) -> list[str]:
    catalog = resolve(resolved.config, {backend.name: backend for backend in backends})
    silent = {b.name for b in backends if not b.settings.command and not b.facts.models}
    served = [
        name
        for model in (status["models"] if status else ())
        if silent.isdisjoint(model["backends"])
        for name in (model["name"], *model["aliases"])
    ]
    vanished = [name for name in served if not catalog.find(name)]
    warnings = list(
        config_warnings.about_vanished([*config_warnings.hidden_names(catalog), *vanished], catalog)
    )
    caveat = f" (but {', '.join(sorted(silent))} listed no models)" * bool(silent)
    return warnings + [each + caveat for each in config_warnings.about_clients(catalog)]


async def _addresses(file: Config) -> Addresses:
    """A name that has no address shows as a backend that cannot serve."""
    found = {}
    for name in followed_names(file):
        with contextlib.suppress(OSError):
            found[name] = await look_up(name)
    return found


def _cluster_warnings(config: Config) -> list[str]:
    if config.cluster is None:
        return []
    valkey = Valkey(config.cluster)
    try:
        valkey.blocking.ping()
    except valkey.faults as error:
        reason = str(error).rstrip(".")
        problem = f"Valkey at {valkey.address} cannot be used now ({reason})"
        return [f"{problem}; until it can, each replica goes on alone"]
    return []


def _status_of(proxy: RunningProxy, resolved: ResolvedConfig) -> Json | None:
    """None unless a proxy runs there that has some of this file's servers."""
    with contextlib.suppress(CommandError):
        status = proxy.call("GET", "/admin/status", timeout=3)
        sections = resolved.config.backends
        digests = {each.server_digest for each in sections.values()}
        backends = status.get("backends", ())  # Another program may answer there.
        if any(each["name"] in sections or each["server"] in digests for each in backends):
            return status
    return None


def _running_without_a_file(url: str | None) -> tuple[RunningProxy, Json]:
    proxy = RunningProxy(url, None)
    try:
        return proxy, proxy.call("GET", "/admin/status")
    except NoAnswer as error:
        if url:
            raise
        fix = "Or name a config file with -c FILE, and its models are tried with none running"
        raise CommandError(f"{error.message}. {fix}") from None


def _probe(
    config: Config | None,
    proxy: RunningProxy,
    status: Json | None,
    model: str | None,
    as_json: bool,
) -> None:
    from proxy.cli.probe import probe_models  # It brings in the whole server.

    run(probe_models(config, proxy, status, model, as_json))


@click.command()
@click.argument("model", required=False)
@proxy_options
@click.option("--probe", is_flag=True, help="Also try each model, or only MODEL, and report on it.")
@click.option("--json", "as_json", is_flag=True, help="Print the report of --probe as JSON.")
def check(
    model: str | None, url: str | None, path: Path | None, probe: bool, as_json: bool
) -> None:
    """Validate a config file, and try its models.

    With `--json`, each of the `models` has `checks`. A check's `verdict` is `ok`, `repaired`,
    `fails`, `unknown` or `not_applicable`. A failed check does not change the exit status, but a
    model that gives no reply at all makes it 1.
    """
    if not probe and (model or as_json):
        problem = "--json needs --probe" if as_json else "MODEL needs --probe; a file goes after -c"
        raise click.UsageError(problem)
    if probe and path is None and not DEFAULT_CONFIG.exists():
        _probe(None, *_running_without_a_file(url), model, as_json)
        return
    if url and path is None and not DEFAULT_CONFIG.exists():
        raise CommandError("there is no routes.yaml here. Name one with -c FILE, or add --probe")
    startup = read_startup(path)
    check_needs(startup)
    gpus = read_gpus(startup.config)
    survey = survey_of(startup.config, Surveyor())
    resolved = resolve_config(startup.config, survey, gpus, run(_addresses(startup.config)))
    proxy = RunningProxy(url, startup.path)
    config = resolved.config
    backends = run(probed(config.backends, only=_is_asked))
    status = proxy.call("GET", "/admin/status") if url else _status_of(proxy, resolved)
    warnings = [*gpus.warnings(), *tokenizer_warnings(config), *resolved.warnings]
    warnings += [*config_warnings.about_sizes(config, gpus), *_backend_warnings(resolved, backends)]
    warnings += _cluster_warnings(config)
    for warning in warnings + _name_warnings(resolved, backends, status):
        click.echo(f"warning: {printable(warning)}", err=True)
    counts = [counted(len(config.backends), "backend"), counted(len(config.models), "named model")]
    counts += [counted(len(config.profiles), "profile")] * bool(config.profiles)
    click.echo(f"{startup.path} is valid: {', '.join(counts)}", err=as_json)
    if probe:
        _probe(config, proxy, status, model, as_json)
