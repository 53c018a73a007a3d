"""NVIDIA cards, through NVML. Any of these calls can hang inside the driver."""

import re
import time
from collections.abc import Callable
from typing import Any

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.gpus.cards import Card, Holder
from proxy.gpus.procfs import process_name, sysfs, system_memory, text_of

# These share the system's memory, and NVML's own figures for them are missing or misleading.
_UNIFIED = re.compile(r"GB10\b|Orin|Thor|Tegra")
# An open NVML keeps a laptop's card awake, and the driver waits some seconds before it suspends.
_REST_SECONDS = 20.0
_LITTLE = 64 << 20  # A display server holds about this much.


def _power(card: Card, name: str) -> str:
    return text_of(sysfs() / f"bus/pci/devices/{card.pci}/power/runtime_{name}")


def _is_suspended(card: Card) -> bool:
    return _power(card, "status") == "suspended"


def _could_suspend(card: Card) -> bool:
    has_before = _power(card, "suspended_time") not in ("", "0")
    return has_before and all((holder.size or 0) < _LITTLE for holder in card.holders)


class NvmlReader:
    name = "NVML"

    def __init__(self) -> None:
        self._is_open = False
        self._cards: list[Card] = []
        self._rests_until = 0.0

    def read(self, *, urgent: bool = False) -> list[Card]:
        """A card that is suspended, or is being left to suspend, keeps its last reading."""
        if self._cards and all(map(_is_suspended, self._cards)):
            self._rests_until = 0.0  # The card is then read as soon as something wakes it.
        elif urgent or time.monotonic() >= self._rests_until:
            self._cards = self._ask_the_driver()
        return self._cards

    def _ask_the_driver(self) -> list[Card]:
        import pynvml  # It is slow to import, so that happens here on the reader's own thread.

        try:
            if not self._is_open:
                pynvml.nvmlInit()
                self._is_open = True
            asleep = {card.index: card for card in self._cards if _is_suspended(card)}
            indexes = range(pynvml.nvmlDeviceGetCount())
            cards = [card for n in indexes if (card := asleep.get(n) or _read_card(pynvml, n))]
            if cards and all(map(_could_suspend, cards)):
                self._is_open = False
                self._rests_until = time.monotonic() + _REST_SECONDS
                pynvml.nvmlShutdown()
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
                return []
            raise OSError(str(error)) from error
        return cards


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
        # The total less the used memory would count the driver's own share as free.
        free=memory.free if memory else None,
        holders=tuple(Holder(pid, process_name(pid), size) for pid, size in held.items()),
        unified=unified,
        shared=None if memory else system_memory(),
    )
