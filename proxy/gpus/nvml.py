"""NVIDIA cards, through NVML. Any of these calls can hang inside the driver."""

import re
from collections.abc import Callable
from typing import Any

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.gpus.cards import Card, Holder
from proxy.gpus.host import process_name, system_memory

# These share the system's memory, and NVML's own figures for them are missing or misleading.
_UNIFIED = re.compile(r"GB10\b|Orin|Thor|Tegra")


class NvmlReader:
    name = "NVML"

    def __init__(self) -> None:
        self._started = False

    def read(self) -> list[Card]:
        import pynvml  # slow to import, so it happens here on the reader's own thread

        try:
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
            count = pynvml.nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return []
            raise OSError(str(error)) from error
        cards = (_read_card(pynvml, index) for index in range(count))
        return [card for card in cards if card]


def _read_card(nvml: Any, index: int) -> Card | None:
    def ask(call: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return call(*arguments)
        except nvml.NVMLError:
            return None

    # The count includes cards that this process may not open.
    handle = ask(nvml.nvmlDeviceGetHandleByIndex, index)
    if handle is None:
        return None
    pci = ask(nvml.nvmlDeviceGetPciInfo, handle)
    memory = ask(nvml.nvmlDeviceGetMemoryInfo, handle, nvml.nvmlMemory_v2) or ask(
        nvml.nvmlDeviceGetMemoryInfo, handle
    )
    product = ask(nvml.nvmlDeviceGetName, handle)
    unified = bool(_UNIFIED.search(product or ""))
    memory = None if unified else memory
    # The unversioned names raise an error of another kind when the driver is older.
    lists = (
        nvml.nvmlDeviceGetComputeRunningProcesses_v3,
        nvml.nvmlDeviceGetGraphicsRunningProcesses_v3,
    )
    held = {p.pid: p.usedGpuMemory for processes in lists for p in ask(processes, handle) or ()}
    return Card(
        "nvidia",
        uuid=canonical_uuid(ask(nvml.nvmlDeviceGetUUID, handle) or ""),
        pci=canonical_pci(pci.busId) if pci else None,
        product=product,
        index=index,
        total=memory.total if memory else None,
        # Not total less used, which would count the driver's own share as free.
        free=memory.free if memory else None,
        holders=tuple(Holder(pid, process_name(pid), size) for pid, size in held.items()),
        unified=unified,
        shared=None if memory else system_memory(),
    )
