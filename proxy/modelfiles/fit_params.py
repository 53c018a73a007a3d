"""Asking llama.cpp's own `llama-fit-params` what a model takes. It loads no weights."""

import asyncio
import contextlib
import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from proxy.config.flags import LlamaFlags, is_llama_app
from proxy.config.values import file_path
from proxy.core.threads import on_own_thread
from proxy.modelfiles.memory import Footprint, VramEstimator, grows_with_slots

PROGRAM = "llama-fit-params"
_TIMEOUT = 20.0
# It refuses the server's other flags.
_PASSED_ON = (
    *("--ctx-size", "--batch-size", "--ubatch-size", "--cache-type-k", "--cache-type-v"),
    *("--flash-attn", "--n-gpu-layers", "--n-cpu-moe", "--cpu-moe", "--override-tensor"),
    *("--override-kv", "--device", "--split-mode", "--tensor-split", "--swa-full"),
    *("--no-kv-offload", "--n-cpu-ffn", "--no-repack"),
)
_ROW = re.compile(r"^(\S+) (\d+) (\d+) (\d+) *$", re.MULTILINE)
_CPU_BUFFER = re.compile(r"CPU compute buffer size = +([\d.]+) MiB")
_REPACKING = re.compile(r"(?:CPU_\w+|AMX)(?<!Mapped) model buffer size")
_MIB = 1 << 20


def _program(flags: LlamaFlags, path: str | None) -> list[str]:
    """Finds the one that came with this llama-server, since builds differ in what they support."""
    server = shutil.which(file_path(flags.program or "llama-server"), path=path)
    if server and is_llama_app(flags.program):
        return [server, "fit-params"]
    folders = [Path(server).parent, Path(server).resolve().parent] if server else []
    found = shutil.which(PROGRAM, path=os.pathsep.join([*map(str, folders), path or os.defpath]))
    return [found] if found else []


def _corrected_by(
    table: str, log: str, estimator: VramEstimator, context: int
) -> VramEstimator | None:
    rows = {name: [int(n) * _MIB for n in sizes] for name, *sizes in _ROW.findall(table)}
    on_the_host = rows.pop("Host", None)
    if rows:
        on_cards = Footprint(*map(sum, zip(*rows.values(), strict=True)))
        return estimator.corrected_by(on_cards, context, 0)
    if not on_the_host:
        return None
    listed, kv, buffers = on_the_host
    if logged := _CPU_BUFFER.findall(log):
        # With a BLAS library, its table counts the CPU's one buffer twice.
        buffers = int(float(logged[-1]) * _MIB)
    # Its table leaves out the weights that are repacked for the CPU.
    weights = estimator.model.size
    is_twice = _REPACKING.search(log) and estimator.flags.maps_its_file
    repacked = max(weights - listed, 0) if is_twice else 0
    return estimator.corrected_by(Footprint(weights, kv, buffers), context, repacked)


async def corrected(
    estimator: VramEstimator, context: int, environment: Mapping[str, str]
) -> VramEstimator | None:
    """None if the program is not installed, is too old, or fails."""
    flags = estimator.flags.with_context(context)
    if not (program := await on_own_thread(_program, flags, environment.get("PATH"))):
        return None
    # It knows no shared pool. One slot has the same cache, unless each keeps something of its own.
    slots = flags.slots if grows_with_slots(estimator.model) else flags.pools
    arguments = ["--model", str(file_path(flags.values["--model"])), "--parallel", str(slots)]
    if flags.context and "--ctx-size" not in flags.values:
        arguments += ["--ctx-size", str(flags.context)]
    with contextlib.suppress(OSError, TimeoutError):
        process = await asyncio.create_subprocess_exec(
            *program,
            *arguments,
            *flags.words(_PASSED_ON),
            "--fit-print",
            "on",
            "-v",
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=dict(environment),
        )
        try:
            async with asyncio.timeout(_TIMEOUT):
                table, log = (text.decode(errors="replace") for text in await process.communicate())
        finally:
            if process.returncode is None:
                process.kill()
        return _corrected_by(table, log, estimator, context)
    return None
