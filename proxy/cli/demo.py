"""turnout demo"""

import asyncio
import contextlib
import json
import logging
import shlex
import socket
import sys
import tempfile
from pathlib import Path

import click
import httpx

from proxy.app import Turnout
from proxy.cli.common import listen_option, page_link, run
from proxy.cli.serve import configure_log, listen_on, stop_on_signals
from proxy.config.loader import Startup
from proxy.config.schema import Config
from proxy.config.values import Address
from proxy.core.log import logger
from proxy.core.tasks import spawn
from proxy.gpus.monitor import GpuMonitor
from proxy.simulator.callers import KEYS, Callers
from proxy.simulator.cards import SimulatedCard, SimulatedExporter
from proxy.simulator.model import Script
from proxy.simulator.server import SimulatedServer
from proxy.state import admin_key
from proxy.state.folder_lookup import state_folder_of
from proxy.web.server import HttpServer, bind

_QUESTION = {
    "model": "demo",
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
}
_SCRIPT = Script(
    reasoning="The user asks for the capital of France. That is Paris, so I will say so.",
    answer="",
    pressed_answer="The capital of France is Paris.",
    seconds_per_token=0.02,
)
_UUIDS = [f"GPU-00000000-0000-0000-0000-00000000000{letter}" for letter in "ab"]
_ON_DEMAND_MIB = {"coder": 9216, "writer": 8192}
_CONFIG = """\
# Turnout's demo. The servers, cards and clients are simulated. Save a change and it applies.
listen: "{listen}"
state: {state}
capture: all
poll: 1s

gpus:
  simulated-left: {{uuid: {cards[0]}, exporter: "{exporter}/metrics"}}
  simulated-right: {{uuid: {cards[1]}, exporter: "{exporter}/metrics", reserve: 2GiB}}

backends:
  left:
    url: {left}
    gpus: [simulated-left]
    vram: 20GiB
    enabled: true
  right:
    url: {right}
    gpus: [simulated-right]
    vram: 7GiB
    enabled: true   # set this to false, and `left` takes over
  # Turnout starts these two when they are needed. Only one fits at a time.
  coder:
    command: [{python}, -m, proxy.simulator, "{{port}}", coder]
    place_on: [simulated-right]
    vram: 9GiB
  writer:
    command: [{python}, -m, proxy.simulator, "{{port}}", writer]
    place_on: [simulated-right]
    vram: 8GiB

models:
  demo:
    backends: [left, right]
    strategy: free_vram

clients:
  anonymous: {{limits: {{requests: 6000/min, tokens: 20M/day}}}}
  agent: {{api_key: {agent}, priority: 1}}
  editor: {{api_key: {editor}}}
  chat: {{api_key: {chat}, limits: {{requests: 5/min}}}}

profiles:
  render: {{backends: {{coder: {{enabled: false}}, writer: {{enabled: false}}}}}}
"""


async def _show(http: httpx.AsyncClient, title: str, url: str) -> None:
    response = await http.post(f"{url}/v1/chat/completions", json=_QUESTION)
    message = response.json()["choices"][0]["message"]
    backend = response.headers.get("x-turnout-backend")
    click.secho(
        f"{title}{f' (it picked `{backend}`, which has more VRAM free)' if backend else ''}",
        bold=True,
    )
    for field in ("reasoning_content", "content"):
        click.echo(f"  {field + ':':<19}{json.dumps(message[field])}")
    click.echo()


async def _tour(direct: str, turnout: str, path: Path, key: str) -> None:
    click.echo("\nThe model servers, cards and clients here are simulated. The proxy is real.\n")
    async with httpx.AsyncClient(trust_env=False) as http:
        await _show(
            http, "Asked directly, the model only thinks, and a client shows nothing", direct
        )
        await _show(http, "The same request through Turnout", turnout)
    question = shlex.quote(json.dumps(_QUESTION))
    click.secho("Try it", bold=True)
    click.echo(f"  curl -i {turnout}/v1/chat/completions -d {question}")
    click.echo(f"  curl {turnout}/metrics\n")
    click.echo(f"Status page: {page_link(turnout, key)}")
    click.echo(f"Config, applied when you save it: {path}")
    click.echo("Serving until Ctrl-C.\n")


async def _keep_the_card_true(card: SimulatedCard, turnout: Turnout) -> None:
    """The simulated servers that Turnout starts take no memory by themselves."""
    others = card.used_mib
    while True:
        running = (b.name for b in turnout.fleet.backends.values() if b.lifecycle.placed_on)
        card.used_mib = others + sum(_ON_DEMAND_MIB.get(name, 0) for name in running)
        await asyncio.sleep(0.1)


def _is_the_users(line: logging.LogRecord) -> bool:
    """The simulated clients' requests would push the tour off the screen."""
    return getattr(line, "fields", {}).get("client") not in KEYS


async def _demo(listener: socket.socket) -> None:
    async with contextlib.AsyncExitStack() as stack:
        left, right = [
            await stack.enter_async_context(
                SimulatedServer(models=["demo"], script=_SCRIPT, keeps_last_prompt=True).running()
            )
            for _ in range(2)
        ]
        cards = [SimulatedCard(_UUIDS[0], 24576, 21500), SimulatedCard(_UUIDS[1], 24576, 8200)]
        exporter = HttpServer(SimulatedExporter(cards), bind("127.0.0.1", 0))
        await stack.enter_async_context(exporter.running())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="turnout-demo-")))
        urls = {"exporter": exporter.url, "left": left.url, "right": right.url}
        paths = {"state": json.dumps(str(folder / "state")), "python": json.dumps(sys.executable)}
        listen = "{}:{}".format(*listener.getsockname()[:2])
        path = folder / "routes.yaml"
        path.write_text(_CONFIG.format(listen=listen, cards=_UUIDS, **urls, **paths, **KEYS))
        state = state_folder_of(startup := Startup.from_file(path))
        key = admin_key.saved_or_made()
        turnout = Turnout(
            startup,
            listener,
            state=state,
            gpus=GpuMonitor(list),
            on_config=configure_log,
            own_admin_key=key,
        )
        stopping = stop_on_signals(turnout)
        logger.addFilter(_is_the_users)
        await stack.enter_async_context(turnout.running())
        await _tour(right.url, turnout.server.url, path, key)
        http = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=None))
        for work in (
            _keep_the_card_true(cards[1], turnout),
            Callers(http, turnout.server.url).run(),
        ):
            stack.callback(spawn("simulating", work).cancel)
        await stopping.wait()


@click.command()
@listen_option
def demo(listen: Address | None) -> None:
    """Run over simulated servers and cards."""
    run(_demo(listen_on(listen or Config().listen)))
