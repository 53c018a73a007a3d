"""AMD cards, through sysfs. Only files that do not wake a sleeping card are read."""

import os
import re
from pathlib import Path

from proxy.config.card_ids import canonical_pci, canonical_uuid
from proxy.gpus.cards import Card


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path)
    return int(text) if text.isdecimal() else None


class AmdReader:
    name = "amdgpu"

    def __init__(self) -> None:
        self._sysfs = Path(os.environ.get("TURNOUT_SYSFS", "/sys"))
        # `unique_id` cannot be read while a card is suspended or being reset.
        self._uuids: dict[Path, str | None] = {}

    def read(self) -> list[Card]:
        entries = sorted((self._sysfs / "class/drm").glob("card*"))
        return [
            self._read_card(entry)
            for entry in entries
            if re.fullmatch(r"card\d+", entry.name)
            and "DRIVER=amdgpu" in _text(entry / "device/uevent").split()
        ]

    def _read_card(self, entry: Path) -> Card:
        device = (entry / "device").resolve()
        if not self._uuids.get(device):
            self._uuids[device] = canonical_uuid(_text(device / "unique_id"))
        total = _number(device / "mem_info_vram_total") or None
        used = _number(device / "mem_info_vram_used")
        return Card(
            "amd",
            uuid=self._uuids[device],
            pci=canonical_pci(device.name),
            product=_text(device / "product_name") or None,
            drm_card=entry.name,
            total=total,
            free=max(total - used, 0) if total and used is not None else None,
        )
