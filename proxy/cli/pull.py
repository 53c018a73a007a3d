"""turnout pull"""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click
from pydantic import TypeAdapter
from rich import progress as bars
from rich.console import Console

from proxy.agents import AGENTS
from proxy.cli.common import CommandError, optional_file_config
from proxy.cli.inspection import read_gpus
from proxy.cli.remote import RunningProxy, proxy_options
from proxy.cli.setup import own_file_here
from proxy.config.commands import NOT_ON_WINDOWS
from proxy.config.values import format_size
from proxy.core.jsonio import Json
from proxy.core.log import printable
from proxy.modelfiles.folders import hub_cache, stem_of
from proxy.modelfiles.headers import HeaderCache, ModelKind, Unusable
from proxy.pulling import pull as pulling
from proxy.pulling.job import Progress, PullError, Report, folder_among, hub_name
from proxy.pulling.puller import SECONDS_UNTIL_SERVED, job_for, served_folders

_NEXT = "Next: turnout launch hermes"
_POLL = 0.3
_STEPS_IN_A_LOG = 10


@contextlib.contextmanager
def _showing() -> Iterator[Report]:
    """A terminal gets a bar for each file, and a log gets a line for each tenth."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    name = bars.TextColumn("{task.description}", markup=False)
    columns = (bars.BarColumn(), bars.DownloadColumn(True), bars.TransferSpeedColumn())
    shown = bars.Progress(name, *columns, bars.TimeRemainingColumn(), console=console)
    tasks: dict[str, bars.TaskID] = {}
    lines = set[tuple[str, int]]()

    def show(progress: Progress) -> None:
        text = printable(progress.status)
        done = progress.completed or 0
        if not progress.total:
            console.print(text)
        elif console.is_terminal:
            if text not in tasks:
                tasks[text] = shown.add_task(Path(text).name, total=progress.total, completed=done)
            shown.update(tasks[text], completed=done)
        elif (step := (text, _STEPS_IN_A_LOG * done // progress.total)) not in lines:
            lines.add(step)
            console.print(f"{text}: {done / progress.total:.0%} of {format_size(progress.total)}")

    with shown if console.is_terminal else contextlib.nullcontext():
        yield show


def _pull_there(proxy: RunningProxy, name: str, report: Report) -> None:
    for line in proxy.lines_of("/api/pull", {"model": name}):
        if "error" in line:
            raise PullError(line["error"])
        if line["status"] == "success":
            return
        report(TypeAdapter(Progress).validate_python(line))
    raise PullError(f"{proxy.url} stopped answering. Pull again, and it goes on where it was")


def _once_served(proxy: RunningProxy, file: str) -> Json:
    deadline = time.monotonic() + SECONDS_UNTIL_SERVED
    while time.monotonic() < deadline:
        status = proxy.call("GET", "/admin/status")
        own = {each["name"] for each in status["backends"] if _is_of(each, file)}
        for model in (each for each in status["models"] if own.intersection(each["backends"])):
            return dict(model)
        if problem := next((each for each in status["warnings"] if file in each), None):
            raise PullError(problem)
        time.sleep(_POLL)
    raise PullError(f"{file} was downloaded, but is not served. Check the folder's `exclude`")


def _is_of(backend: Json, file: str) -> bool:
    return bool(backend["file"]) and os.path.realpath(backend["file"]) == os.path.realpath(file)


def _pull_here(
    proxy: RunningProxy, status: Json | None, path: Path | None, name: str, report: Report
) -> str:
    """Returns what to do next."""
    if sys.platform == "win32":
        raise PullError(NOT_ON_WINDOWS)
    config = optional_file_config(path)
    served = status["config"]["folders"] if status else served_folders(config)
    job = job_for(hub_name(name), config, read_gpus(config), folder_among(served))
    file = pulling.pull(job, report)
    report(Progress(f"It is in {file}"))
    if not any(map(os.path.isdir, served)) and (status or path):
        return f"To serve it, add {hub_cache()} to `folders` in Turnout's config file."
    if status:
        model = _once_served(proxy, file)
        flag = f"--model {shlex.quote(model['name'])}"
        if model["state"] == "disabled":
            return f"It is disabled. Next: turnout enable {shlex.quote(model['backends'][0])}"
        return f"It is served as {model['name']}. " + (_unfit_for_agents(file) or f"{_NEXT} {flag}")
    flag = f" -c {shlex.quote(str(path.absolute()))}" if path else ""
    unfit = _unfit_for_agents(file)
    next_step = f"{unfit} Next: turnout serve" if unfit else _NEXT
    return f"{stem_of(file)} is ready. {next_step}{flag}"


def _unfit_for_agents(file: str) -> str | None:
    header = HeaderCache().of([file])[file]
    if isinstance(header, Unusable):
        raise PullError(f"{file} cannot be served: {header.why}")
    if (kind := header.kind(stem_of(file))) is not ModelKind.CHAT:
        return f"It is for {kind}, and does not chat."
    window = header.trained_window
    is_short = window and window < AGENTS["hermes"].least_window
    return f"Its window of {window:,} tokens suits chats, but few agents." if is_short else None


@click.command()
@click.argument("name", metavar="REPO[:QUANT]")
@proxy_options
def pull(name: str, url: str | None, path: Path | None) -> None:
    """Download a GGUF model from the Hugging Face hub, to where Turnout serves it."""
    path = own_file_here(path)
    proxy = RunningProxy.of_a_file(url, path)
    status = proxy.status_if_running(must_be=bool(url))
    # Here it has this shell's token. A container or another user has folders of its own.
    folders = status["config"]["folders"] if status else ()
    is_here = not status or (proxy.is_local and (not folders or any(map(os.path.exists, folders))))
    try:
        hub_name(name)
        with _showing() as report:
            if is_here:
                ending = _pull_here(proxy, status, path, name, report)
            else:
                _pull_there(proxy, name, report)
                ending = f"{name} is served at {proxy.url}."
    except PullError as error:
        raise CommandError(printable(str(error))) from None
    except KeyboardInterrupt:
        raise CommandError("Stopped. Pull again, and it goes on where it was.") from None
    click.echo(printable(ending))
