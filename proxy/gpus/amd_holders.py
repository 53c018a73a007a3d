"""Which processes hold memory on AMD cards: ROCm's from sysfs, and any other from /proc."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from proxy.config.card_ids import canonical_pci
from proxy.gpus import procfs
from proxy.gpus.cards import Holder
from proxy.gpus.procfs import number_in, text_of

_UNITS = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20}


@dataclass(frozen=True, slots=True)
class ComputeNode:
    index: int  # This is the index as ROCm counts.
    gpu_id: str


def _numbered(folder: Path) -> list[Path]:
    try:
        return sorted(
            (p for p in folder.iterdir() if p.name.isdecimal()), key=lambda p: int(p.name)
        )
    except OSError:
        return []


def compute_nodes(sysfs: Path) -> dict[str, ComputeNode]:
    """By PCI address."""
    nodes: dict[str, ComputeNode] = {}
    for folder in _numbered(sysfs / "class/kfd/kfd/topology/nodes"):
        pairs = re.findall(r"^(\w+) (\d+)$", text_of(folder / "properties"), re.MULTILINE)
        facts = Counter({name: int(value) for name, value in pairs})
        if facts["simd_count"]:  # The others are CPUs.
            place = facts["location_id"]
            pci = f"{facts['domain']:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}"
            nodes[pci] = ComputeNode(len(nodes), text_of(folder / "gpu_id"))
    return nodes


def _drm_clients(process: Path) -> Iterator[tuple[str, str, int]]:
    """The PCI address, client id and VRAM of each card that this process has open."""
    for descriptor in _numbered(process / "fd"):
        try:
            if not str(descriptor.readlink()).startswith("/dev/dri/"):
                continue
        except OSError:
            continue
        info = text_of(process / "fdinfo" / descriptor.name)
        fields = dict(re.findall(r"^drm-([\w-]+):\s*(.*)$", info, re.MULTILINE))
        size = fields.get("resident-vram") or fields.get("memory-vram", "")
        match = re.fullmatch(r"(\d+) ?(|KiB|MiB)", size)
        pci = canonical_pci(fields.get("pdev", ""))
        if match and pci:
            yield pci, fields.get("client-id", str(descriptor)), int(match[1]) * _UNITS[match[2]]


def holders_by_card(sysfs: Path, nodes: dict[str, ComputeNode]) -> dict[str, tuple[Holder, ...]]:
    held: dict[str, Counter[int]] = defaultdict(Counter)
    seen = set()  # Processes can share a client.
    for process in _numbered(procfs.PROC):
        for pci, client, size in _drm_clients(process):
            if (pci, client) not in seen:
                seen.add((pci, client))
                held[pci][int(process.name)] += size
    for process in _numbered(sysfs / "class/kfd/kfd/proc"):
        pid = int(process.name)
        for pci, node in nodes.items():  # Both sources can report the same memory.
            held[pci][pid] = max(held[pci][pid], number_in(process / f"vram_{node.gpu_id}") or 0)
    return {
        pci: tuple(Holder(pid, procfs.process_name(pid), n) for pid, n in sizes.most_common() if n)
        for pci, sizes in held.items()
    }
