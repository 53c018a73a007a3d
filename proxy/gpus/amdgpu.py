"""AMD cards, through sysfs. Only files that do not wake a sleeping card are read."""

import re
import time
from pathlib import Path

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.gpus.amd_holders import ComputeNode, compute_nodes, holders_by_card
from proxy.gpus.cards import Card, Holder
from proxy.gpus.procfs import number_in, sysfs, system_memory, text_of

_GIB = 1 << 30
# Looking for holders walks all of /proc, so it waits until memory has moved, or this long.
_HOLDERS_SECONDS = 60.0
_HOLDERS_STEP = 128 << 20


def _memory(device: Path, kind: str) -> tuple[int | None, int | None]:
    total = number_in(device / f"mem_info_{kind}_total") or None
    used = number_in(device / f"mem_info_{kind}_used")
    return total, max(total - used, 0) if total and used is not None else None


def _is_integrated(device: Path, vram: int, gtt: int) -> bool:
    if any(text_of(label) == "vddnb" for label in device.glob("hwmon/hwmon*/in1_label")):
        return True  # Only an APU reports a northbridge's voltage.
    has_own_memory = any(
        (device / name).exists() for name in ("mem_info_vram_vendor", "board_info")
    )
    return not has_own_memory and vram <= 4 * _GIB and gtt >= max(8 * _GIB, 4 * vram)


class AmdReader:
    name = "amdgpu"

    def __init__(self) -> None:
        self._sysfs = sysfs()
        # `unique_id` cannot be read while a card is suspended or being reset.
        self._uuids: dict[Path, str | None] = {}
        self._nodes: dict[str, ComputeNode] = {}
        self._holders: dict[str, tuple[Holder, ...]] = {}
        self._holders_found_at: object = None

    def read(self, *, urgent: bool = False) -> list[Card]:
        entries = [
            entry
            for entry in sorted((self._sysfs / "class/drm").glob("card*"))
            if re.fullmatch(r"card\d+", entry.name)
            and "DRIVER=amdgpu" in text_of(entry / "device/uevent").split()
        ]
        memories = [_memory(entry / "device", "vram") for entry in entries]
        moment = (
            time.monotonic() // _HOLDERS_SECONDS,
            [(free or 0) // _HOLDERS_STEP for _, free in memories],
        )
        if entries and moment != self._holders_found_at:
            self._nodes = compute_nodes(self._sysfs)
            self._holders = holders_by_card(self._sysfs, self._nodes)
            self._holders_found_at = moment
        return [self._card(entry, *memory) for entry, memory in zip(entries, memories, strict=True)]

    def _card(self, entry: Path, total: int | None, free: int | None) -> Card:
        device = (entry / "device").resolve()
        if not self._uuids.get(device):
            self._uuids[device] = canonical_uuid(text_of(device / "unique_id"))
        pci = canonical_pci(device.name)
        node = self._nodes.get(pci or "")
        gtt, free_gtt = _memory(device, "gtt")
        system = system_memory() if gtt else None
        return Card(
            "amd",
            uuid=self._uuids[device],
            pci=pci,
            product=text_of(device / "product_name") or None,
            index=node.index if node else None,
            drm_card=entry.name,
            total=total,
            free=free,
            unified=_is_integrated(device, total or 0, gtt or 0),
            shared=(gtt, min(free_gtt or 0, system[1])) if gtt and system else None,
            holders=self._holders.get(pci or "", ()),
        )
