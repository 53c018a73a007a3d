"""NVIDIA cards, through NVML. Any of these calls can hang inside the driver."""

from collections.abc import Callable
from typing import Any

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.gpus.cards import Card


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
    return Card(
        "nvidia",
        uuid=canonical_uuid(ask(nvml.nvmlDeviceGetUUID, handle) or ""),
        pci=canonical_pci(pci.busId) if pci else None,
        product=ask(nvml.nvmlDeviceGetName, handle),
        index=index,
        total=memory.total if memory else None,
        # Not total less used, which would count the driver's own share as free.
        free=memory.free if memory else None,
    )
