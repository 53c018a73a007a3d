"""One look at the cards and the servers, for the commands that need no running Turnout."""

import asyncio
import contextlib
from collections.abc import Callable

from proxy.admin.machines import takes_its_admin_key
from proxy.config.schema import BackendSettings, Config
from proxy.fleet.backend import Backend
from proxy.fleet.prober import Prober
from proxy.gpus.monitor import GpuMonitor
from proxy.upstream.client import Pool

_GPU_TIMEOUT = 6.0


def read_gpus(config: Config) -> GpuMonitor:
    """Takes one reading, which counts as fresh for as long as the command runs."""
    monitor = GpuMonitor()
    monitor.configure(config.cards(), interval=3600)
    monitor.wait_for_first_readings(_GPU_TIMEOUT)
    return monitor


async def probed(
    sections: dict[str, BackendSettings], only: Callable[[Backend], bool] = bool
) -> list[Backend]:
    """Probes each backend once, and briefly, since a person is waiting."""
    with contextlib.closing(Pool()) as http:
        backends = [Backend(name, settings, http) for name, settings in sections.items()]
        await asyncio.gather(
            *(Prober(backend).probe(timeout=3) for backend in filter(only, backends))
        )
    return backends


async def with_wrong_admin_keys(backends: list[Backend]) -> list[Backend]:
    with contextlib.closing(Pool()) as http:
        machines = (each for each in backends if each.engine.is_turnout and each.admin_peer)
        asked = [Backend(each.name, each.settings, http) for each in machines]
        answers = await asyncio.gather(*map(takes_its_admin_key, asked))
    return [each for each, is_taken in zip(asked, answers, strict=True) if not is_taken]
