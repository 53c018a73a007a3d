"""The real proxy, in this process, on real sockets."""

import asyncio
import contextlib
import json

from proxy.app import Turnout
from proxy.config.loader import Startup
from proxy.gpus.monitor import GpuMonitor
from proxy.simulator.model import Script
from proxy.simulator.server import SimulatedServer
from proxy.state import admin_key
from proxy.state.folder_lookup import state_folder_of
from proxy.web.server import HttpServer, bind
from tests.support.client import Client
from tests.support.waiting import until


def config_text(config):
    """JSON is YAML. A server stands for its URL."""
    return json.dumps({"poll": "100ms", **config}, default=lambda server: server.url, indent=1)


class Proxy(Client):
    def __init__(self, turnout, path, config, stop):
        super().__init__(turnout.server.url)
        self.stop = stop
        self.turnout = turnout
        self.path = path
        self.config = config
        self.fleet, self.scheduler = turnout.fleet, turnout.scheduler

    def backend(self, name="a"):
        return self.fleet.backends[name]

    async def save(self, **changes):
        """Write the file, and wait until it has been read."""
        before = await self.metric("config_reloads_total")
        self.config |= changes
        self.path.write_text(config_text(self.config))
        await self.until_metric("config_reloads_total", before + 1)

    async def until_read_ahead(self, timeout=15):
        """Until nothing is left to read ahead."""
        await until(lambda: self.turnout.read_ahead.is_at_rest, timeout)

    async def timeline_of(self, reply):
        found = await self.http.get(f"/admin/requests/{reply.headers['x-request-id']}")
        return " ".join(found.json()["notes"])

    async def until_queued(self, count):
        await until(lambda: self.scheduler.queued == count)


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.tls = None  # for servers that a test makes by itself
        self._proxies = []
        self._closers = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await asyncio.gather(*(close() for close in self._closers))

    async def enter(self, context):
        stack = contextlib.AsyncExitStack()
        self._closers.append(stack.aclose)
        return await stack.enter_async_context(context)

    async def server(self, engine="llamacpp", script=None, **settings):
        server = SimulatedServer(engine, script=script or Script(), **settings)
        return await self.enter(server.running())

    async def serve(self, app):
        server = HttpServer(app, bind("127.0.0.1", 0))
        await self.enter(server.running())
        return server

    async def client(self, url):
        client = Client(url)
        self._closers.append(client.aclose)
        return client

    async def proxy(self, *servers, model=None, gpu_readers=list, parts=None, port=0, **config):
        """Servers become the backends a, b, c. `model` holds the settings of the model `sim`."""
        config.setdefault("backends", dict(zip("abcdefgh", servers, strict=False)))
        if model is not None:
            config["models"] = {"sim": {"backends": list(config["backends"]), **model}}
        if config.get("state", "off") not in ("off", "auto"):
            config["state"] = str(self.folder / config["state"])
        path = self.folder / f"routes-{len(self._proxies)}.yaml"
        path.write_text(config_text(config))
        startup = Startup.from_file(path)
        state = state_folder_of(startup) if "state" in config else None
        listener, key = bind("127.0.0.1", port), admin_key.saved_or_made()
        parts = parts or {"gpus": GpuMonitor(gpu_readers)}
        turnout = Turnout(startup, listener, state=state, own_admin_key=key, **parts)
        await self.enter(turnout.running())
        stop = self._closers[-1]
        await turnout.fleet.wait_for_first_probes(15)
        proxy = Proxy(turnout, path, config, stop)
        self._closers.insert(0, proxy.aclose)
        self._proxies.append(proxy)
        return proxy

    async def pair(self, engine="llamacpp", script=None, *, model=None, config=None, **settings):
        server = await self.server(engine, script, **settings)
        return server, await self.proxy(server, model=model, **(config or {}))

    async def assert_nothing_leaked(self):
        backends = [b for proxy in self._proxies for b in proxy.fleet.backends.values()]
        await until(lambda: not any(b.in_flight or b.pool.taken for b in backends))
        assert not any(proxy.scheduler.queued for proxy in self._proxies)
