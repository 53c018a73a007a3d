"""Starting each proxy on a core of its own, and reading what it costs."""

import asyncio
import contextlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from proxy.hosting.reaper import descendants
from tests.bench import load
from tests.support.engines import ROOT, clean_environment, installed
from tests.support.processes import Program, free_port
from tests.support.waiting import until

PROXY_CORE, *OTHER_CORES = sorted(os.sched_getaffinity(0))


def turnout(folder, port, backends, own_models=False, slots=None, python=sys.executable, **config):
    """The default config, unless `config` says otherwise."""
    urls = {f"b{n}": f"http://127.0.0.1:{each}" for n, each in enumerate(backends)}
    if slots:
        urls = {name: {"url": url, "slots": slots} for name, url in urls.items()}
    if own_models:
        config["models"] = {f"m{name}": name for name in urls} | {"sim": {"backends": ["b0", "b1"]}}
    (folder / "routes.yaml").write_text(json.dumps({"backends": urls, **config}))
    return [Path(python).with_name("turnout"), "serve", "--listen", f"127.0.0.1:{port}"]


def nginx(folder, port, backends):
    servers = "".join(f"server 127.0.0.1:{each};" for each in backends)
    temporary = "".join(
        f"{kind}_temp_path {folder}/{kind};"
        for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(f"""
        user root root; daemon off; master_process off;
        pid {folder}/pid; events {{ worker_connections 8192; }}
        http {{
            access_log off; client_body_buffer_size 1m; keepalive_requests 10000000; {temporary}
            upstream models {{ {servers} keepalive 512; }}
            server {{
                listen 127.0.0.1:{port};
                proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
                proxy_read_timeout 300s;
                location / {{ proxy_pass http://models; }}
            }}
        }}""")
    return [
        installed("peer-nginx/bin/nginx"),
        "-e",
        "stderr",
        "-p",
        folder,
        "-c",
        folder / "nginx.conf",
    ]


def _rust_flags(port, backends):
    return [
        *("--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
        *("--worker-urls", *(f"http://127.0.0.1:{each}" for each in backends)),
    ]


def vllm_router(folder, port, backends):
    return [installed("peer-vllm-router/bin/vllm-router"), *_rust_flags(port, backends)]


def smg(folder, port, backends):
    program = installed("peer-smg/bin/smg")
    return [program, "launch", "--disable-tokenizer-autoload", *_rust_flags(port, backends)]


def smg_with(policy):
    return lambda *where: [*smg(*where), "--policy", policy, "--log-level", "warn"]


def litellm(folder, port, backends):
    models = [
        {
            "model_name": "sim",
            "litellm_params": {
                "model": "hosted_vllm/sim",
                "api_base": f"http://127.0.0.1:{each}/v1",
            },
        }
        for each in backends
    ]
    config = {"model_list": models, "general_settings": {"master_key": load.KEY}}
    (folder / "litellm.yaml").write_text(json.dumps(config))
    flags = (
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--config",
        "litellm.yaml",
        "--telemetry",
        "False",
    )
    return [installed("peer-litellm/bin/litellm"), *flags]


@dataclass
class Running:
    pid: int
    port: int
    start_up: float

    def _processes(self):
        return [Path(f"/proc/{pid}") for pid in {self.pid, *descendants(self.pid)}]

    def cpu_seconds(self):
        """User and system time, of every thread."""
        files = (file for process in self._processes() for file in process.glob("task/*/schedstat"))
        return sum(int(file.read_text().split()[0]) for file in files) / 1e9

    def megabytes(self):
        pages = sum(
            int((process / "statm").read_text().split()[1]) for process in self._processes()
        )
        return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


@contextlib.contextmanager
def paused(others):
    """So that their background work does not share the core with the one that is measured."""
    pids = [other.pid for other in others]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


async def _until_it_answers(program, port):
    deadline = time.monotonic() + 120
    while True:
        assert program.process.poll() is None and time.monotonic() < deadline, program.output
        with contextlib.suppress(ConnectionError):
            group = await load.callers(port, 1)
            try:
                return await group[0].ask(load.chat(1000)())
            finally:
                load.hang_up(group)
        await asyncio.sleep(0.01)


async def until_all_are_up(count, program, port):
    """With no request, from which a router could learn."""
    async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:

        async def are_up():
            assert program.process.poll() is None, program.output
            with contextlib.suppress(httpx.TransportError):
                if (workers := await http.get("/workers")).status_code == 200:
                    return sum(each["is_healthy"] for each in workers.json()["workers"]) == count
                backends = (await http.get("/admin/status")).json()["backends"]
                return all(each["state"] == "up" for each in backends)

        await until(are_up, 100)


@contextlib.asynccontextmanager
async def running(command_for, folder, backends, until_ready=_until_it_answers, **options):
    """Its start-up time runs until it has relayed a first reply."""
    home, port = folder / f"home-{time.monotonic_ns()}", free_port()
    home.mkdir()
    command = ["taskset", "-c", PROXY_CORE, *command_for(home, port, backends, **options)]
    quiet = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    began = time.monotonic()
    with Program(command, home / "log", clean_environment(home) | quiet, home) as program:
        await until_ready(program, port)
        yield Running(program.process.pid, port, time.monotonic() - began)


@contextlib.asynccontextmanager
async def instant_backends(folder, count):
    ports = list({free_port() for _ in range(2 * count)})[:count]
    command = [sys.executable, "-m", "tests.bench.instant_backend", *ports]
    with Program(command, folder / "backends.log", cwd=ROOT) as program:
        await program.says("ready")
        yield ports
