"""turnout serve"""

import asyncio
import contextlib
import errno
import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path

import click

from proxy.app import Turnout
from proxy.cli.common import (
    CommandError,
    check_needs,
    config_option,
    folder_option,
    listen_option,
    page_link,
    run,
)
from proxy.cli.setup import backend_option, startup_for, usual_startup
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.values import Address
from proxy.core import log
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.core.threads import on_own_thread
from proxy.state import admin_key
from proxy.state.folder_lookup import state_folder_of
from proxy.telemetry.reporter import Tracer
from proxy.web.server import bind

_FIRST_PASSED_SOCKET = 3
_TRACING = (
    "SDK_DISABLED",
    "TRACES_EXPORTER",
    "EXPORTER_OTLP_ENDPOINT",
    "EXPORTER_OTLP_TRACES_ENDPOINT",
)


def listen_on(address: Address) -> socket.socket:
    try:
        return bind(*address)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        message = f"cannot listen on {address.host}:{address.port}: {reason}"
        if error.errno == errno.EADDRINUSE:
            message += ". If that is a Turnout, `turnout status` shows it"
        raise CommandError(f"{message}. Choose another address with --listen HOST:PORT") from None


def configure_log(config: Config) -> None:
    log.configure(config.log.level, config.log.format)


def stop_on_signals(turnout: Turnout) -> asyncio.Event:
    """SIGHUP reloads. SIGTERM and SIGINT set the event; a second one cuts the drain short."""
    loop = asyncio.get_running_loop()
    stopping = asyncio.Event()

    def stop() -> None:
        if stopping.is_set():
            turnout.server.abort()
        else:
            logger.info("stopping; requests under way may finish, unless a second signal comes")
            stopping.set()

    def reload() -> None:
        if turnout.reloader:
            spawn("reloading", turnout.reloader.reload_if_possible())

    def on(name: str, action: Callable[[], None]) -> None:
        if number := getattr(signal, name, None):
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(action))

    on("SIGINT", stop)
    on("SIGTERM", stop)
    on("SIGHUP", reload)
    return stopping


def _favour_the_event_loop() -> None:
    # Requests free their objects by themselves, so frequent collections find next to nothing.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    # After each read or write, the loop waits this long for a thread that is parsing or rendering.
    sys.setswitchinterval(0.001)


def _allow_many_sockets() -> None:
    """Each stream takes two, and the usual limit of 1,024 is for programs that use `select`."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def _new_config(config: Config) -> None:
    configure_log(config)
    gc.collect(1)  # Reading YAML leaves cycles behind; a full collection could stall replies.


def _socket_from_systemd() -> socket.socket | None:
    """Its variables are removed, so that a server which Turnout starts does not take them."""
    owner, count, _ = (os.environ.pop(f"LISTEN_{name}", "") for name in ("PID", "FDS", "FDNAMES"))
    if owner != str(os.getpid()) or count in ("", "0"):
        return None
    with contextlib.suppress(OSError):
        listener = socket.socket(fileno=_FIRST_PASSED_SOCKET)
        is_tcp = listener.family in (socket.AF_INET, socket.AF_INET6)
        if count == "1" and is_tcp and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listener.set_inheritable(False)
            return listener
    raise CommandError(
        "give Turnout's socket unit one `ListenStream` with a port, and no `Accept=yes`"
    )


def _tracer() -> Tracer | None:
    """OpenTelemetry's variables set it up.

    There is no tracer unless they name a place for traces.
    """
    given = {name: os.environ.get(f"OTEL_{name}", "").strip().lower() for name in _TRACING}
    is_off = given.pop("SDK_DISABLED") == "true" or given["TRACES_EXPORTER"] == "none"
    if is_off or not any(given.values()):
        return None
    try:
        from proxy.telemetry.tracing import Tracing

        return Tracing()
    except ImportError:
        logger.warning("no traces are sent; they need: pip install 'turnout[tracing]'")
    except Exception as error:  # Each exporter raises its own kinds of error.
        logger.warning("no traces are sent; check the OTEL_ variables: %s", error)
    return None


def _tell_of_the_admin_key(url: str, key: str) -> None:
    """The key stays out of the log, and out of systemd's journal, which others may read."""
    if "JOURNAL_STREAM" in os.environ:
        logger.info("the page and the commands need the admin key in %s", admin_key.path())
    else:
        click.echo(f"This link opens the page with its admin key: {page_link(url, key)}")


async def _stop_once_unlocked(lock: Path, stopping: asyncio.Event) -> None:
    """Each `turnout launch` shares the lock. It is kept until the exit, so that none joins late."""
    import fcntl

    await on_own_thread(fcntl.flock, os.open(lock, os.O_RDWR), fcntl.LOCK_EX)
    stopping.set()


async def _serve(
    startup: Startup, address: Address, passed: socket.socket | None, lock: Path | None
) -> None:
    listener = passed or listen_on(address)
    state = state_folder_of(startup)
    if state:
        is_new = not os.path.exists(state.path)  # noqa: PTH110
        news = ", which is new, so usage and limits begin at zero" if is_new else ""
        logger.info("the state folder is %s%s", state.path, news)
    key = admin_key.saved_or_made()
    turnout = Turnout(
        startup, listener, state=state, tracer=_tracer(), on_config=_new_config, own_admin_key=key
    )
    if passed:
        turnout.server.leave_the_socket_to_a_successor()
        if (port := passed.getsockname()[1]) != address.port != 0:
            logger.warning(
                "systemd's socket has the port %d; put it in `listen`, which commands go by", port
            )
    stopping = stop_on_signals(turnout)
    if lock:
        spawn("waiting for the launched agents", _stop_once_unlocked(lock, stopping))
    async with turnout.running():
        _favour_the_event_loop()
        url = turnout.server.url
        logger.info("Turnout is serving at %s/v1; its status page is %s/ui", url, url)
        if turnout.gate.uses_own_admin_key:
            _tell_of_the_admin_key(url, key)
        await stopping.wait()


@click.command()
@config_option
@listen_option
@backend_option
@folder_option
@click.option("--usual-folders", is_flag=True, hidden=True)
@click.option("--while-locked", "lock", type=click.Path(path_type=Path), hidden=True)
def serve(
    path: Path | None,
    listen: Address | None,
    backends: tuple[str, ...],
    folders: tuple[str, ...],
    usual_folders: bool,
    lock: Path | None,
) -> None:
    """Run the proxy. With no config file and no flags, it serves the usual model folders."""
    startup = usual_startup() if usual_folders else startup_for(path, backends, folders)
    check_needs(startup)
    _allow_many_sockets()
    configure_log(startup.config)
    if not (startup.path or backends or folders):
        served = ", ".join(each.path for each in startup.config.folders)
        logger.info("with no config file, the usual folders are served: %s", served)
    address = listen or startup.config.listen
    run(_serve(startup, address, _socket_from_systemd(), lock))
