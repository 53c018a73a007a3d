"""Starting the real engines that `make engines` puts in .cache/."""

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.processes import Program, free_port
from tests.support.waiting import until

ROOT = Path(__file__).parents[2]
REAL = ROOT / "tests" / "real"
RECENT = "llama-recent"
THINKER = "thinker/SmolLM3-3B.gguf"


def installed(name):
    path = ROOT / ".cache" / name
    assert path.exists(), f"{path} is missing; the Makefile's target for these tests installs it"
    return path


@dataclass
class RealEngine:
    program: Program
    url: str


def clean_environment(home):
    return {"HOME": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}


async def until_answers(program, url, timeout=100):
    async with httpx.AsyncClient(trust_env=False) as http:

        async def answers():
            assert program.process.poll() is None, program.output
            with contextlib.suppress(httpx.TransportError):
                return (await http.get(url)).status_code == 200

        await until(answers, timeout)


def llama_command(port, *flags, build="llama"):
    """A server that thinks, because its template opens a think block."""
    return [
        *(installed(f"{build}/bin/llama-server"), "-m", installed("smollm2.gguf")),
        *(
            "--alias",
            "sim",
            "--chat-template-file",
            REAL / "thinking.jinja",
            "-t",
            "1",
            "--offline",
        ),
        *("--host", "127.0.0.1", "--port", port, *(flags or ("-c", "2048", "-np", "2"))),
    ]


@contextlib.asynccontextmanager
async def _llama(folder, port, command):
    with Program(command, folder / f"llama-{port}.log", clean_environment(folder)) as program:
        await until_answers(program, f"http://127.0.0.1:{port}/health")
        yield RealEngine(program, f"http://127.0.0.1:{port}")


def llama_server(folder, *flags, build="llama"):
    return _llama(folder, port := free_port(), llama_command(port, *flags, build=build))


def thinker_server(folder, *flags):
    """SmolLM3-3B, which was trained to think and to call tools, with its own template."""
    command = [
        *("prlimit", f"--data={8 << 30}", installed(f"{RECENT}/bin/llama-server"), "--offline"),
        *("-m", installed(THINKER), "--alias", "sim", "-c", "8192", "--cache-ram", "1024"),
        *("-t", os.cpu_count(), "--host", "127.0.0.1", "--port", port := free_port(), *flags),
    ]
    return _llama(folder, port, command)


@contextlib.asynccontextmanager
async def ollama_server(folder):
    """It serves the model `sim`, which thinks, with a window of 512."""
    host, ollama = f"127.0.0.1:{free_port()}", installed("ollama/bin/ollama")
    settings = {"OLLAMA_HOST": host, "OLLAMA_CONTEXT_LENGTH": "512", "OLLAMA_NO_CLOUD": "1"}
    settings["OLLAMA_DEBUG"] = "1"
    environment = clean_environment(folder) | settings
    shutil.copy(REAL / "Modelfile.thinking", folder / "Modelfile")
    shutil.copy(installed("smollm2.gguf"), folder)
    with Program([ollama, "serve"], folder / "ollama.log", environment) as program:
        await until_answers(program, f"http://{host}/")
        subprocess.run(
            [ollama, "create", "sim"], cwd=folder, env=environment, check=True, capture_output=True
        )
        yield RealEngine(program, f"http://{host}")
    (folder / "smollm2.gguf").unlink()
    shutil.rmtree(folder / ".ollama")
