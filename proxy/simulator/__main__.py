"""A simulated server as a process of its own, for the demo to start: PORT MODEL"""

import asyncio
import sys

from proxy.simulator.model import Script
from proxy.simulator.server import SimulatedServer

_LOAD_SECONDS = 2
_SCRIPT = Script(
    reasoning="A list can be reversed with a slice, which leaves the original as it is.",
    answer="Use a slice with a step of minus one, as in `items[::-1]`. It makes a new list. "
    "To reverse the list in place, call `items.reverse()`, which returns nothing.",
    seconds_per_token=0.04,
)


async def _serve(port: int, model: str) -> None:
    server = SimulatedServer(models=[model], script=_SCRIPT, slots=1, port=port, loading=True)
    async with server.running():
        print(f"simulator: loading {model}", flush=True)
        await asyncio.sleep(_LOAD_SECONDS)
        server.loading = False
        print(f"simulator: {model} is ready, with one slot", flush=True)
        await asyncio.Event().wait()


asyncio.run(_serve(int(sys.argv[1]), sys.argv[2]))
