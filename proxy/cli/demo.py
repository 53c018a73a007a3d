"""turnout demo"""

import contextlib
import json
import shlex
import socket
import tempfile
from pathlib import Path

import click
import httpx

from proxy.app import Turnout
from proxy.cli.common import listen_option, run
from proxy.cli.serve import configure_log, listen_on, stop_on_signals
from proxy.config.loading import Startup
from proxy.config.schema import Config
from proxy.config.values import Address
from proxy.simulator.cards import SimulatedCard, SimulatedExporter
from proxy.simulator.model import Script
from proxy.simulator.server import SimulatedServer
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
_CARDS = [
    SimulatedCard("GPU-00000000-0000-0000-0000-00000000000a", 24576, 21500),
    SimulatedCard("GPU-00000000-0000-0000-0000-00000000000b", 24576, 15000),
]
_CONFIG = """\
# Turnout's demo. The servers and cards are simulated. Save a change and it applies.
listen: "{listen}"

gpus:
  simulated-left: {{uuid: {cards[0].uuid}, exporter: "{exporter}/metrics"}}
  simulated-right: {{uuid: {cards[1].uuid}, exporter: "{exporter}/metrics"}}

backends:
  left:
    url: {left}
    gpus: [simulated-left]
    enabled: true
  right:
    url: {right}
    gpus: [simulated-right]
    enabled: true   # set this to false, and `left` takes over

models:
  demo:
    backends: [left, right]
    strategy: free_vram

clients:
  anonymous: {{limits: {{requests: 6000/min, tokens: 20M/day}}}}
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


async def _tour(direct: str, turnout: str, path: Path) -> None:
    click.echo("\nThe two model servers and the two cards here are simulated. The proxy is real.\n")
    async with httpx.AsyncClient(trust_env=False) as http:
        await _show(
            http, "Asked directly, the model only thinks, and a client shows nothing", direct
        )
        await _show(http, "The same request through Turnout", turnout)
    question = shlex.quote(json.dumps(_QUESTION))
    click.secho("Try it", bold=True)
    click.echo(f"  curl -i {turnout}/v1/chat/completions -d {question}")
    click.echo(f"  curl {turnout}/metrics\n")
    click.echo(f"Status page: {turnout}/ui")
    click.echo(f"Config, applied when you save it: {path}")
    click.echo("Serving until Ctrl-C.\n")


async def _demo(listener: socket.socket) -> None:
    async with contextlib.AsyncExitStack() as stack:
        left, right = [
            await stack.enter_async_context(
                SimulatedServer(models=["demo"], script=_SCRIPT, keeps_last_prompt=True).running()
            )
            for _ in range(2)
        ]
        exporter = HttpServer(SimulatedExporter(_CARDS), bind("127.0.0.1", 0))
        await stack.enter_async_context(exporter.running())
        path = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="turnout-demo-")), "routes.yaml"
        )
        listen = "{}:{}".format(*listener.getsockname()[:2])
        path.write_text(
            _CONFIG.format(
                listen=listen, cards=_CARDS, exporter=exporter.url, left=left.url, right=right.url
            )
        )
        turnout = Turnout(
            Startup.from_file(path), listener, gpu_readers=list, on_config=configure_log
        )
        stopping = stop_on_signals(turnout)
        await stack.enter_async_context(turnout.running())
        await _tour(right.url, turnout.server.url, path)
        await stopping.wait()


@click.command()
@listen_option
def demo(listen: Address | None) -> None:
    """Run over simulated servers and cards."""
    run(_demo(listen_on(listen or Config().listen)))
