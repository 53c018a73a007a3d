"""One reading of one card."""

from dataclasses import dataclass, replace
from typing import Literal

from proxy.config.schema import GpuSettings

Vendor = Literal["nvidia", "amd"]


@dataclass(frozen=True, slots=True)
class Holder:
    pid: int
    name: str
    size: int | None


def is_comfyui(holder: Holder) -> bool:
    return "comfy" in holder.name.lower()


@dataclass(frozen=True, slots=True)
class Card:
    vendor: Vendor
    uuid: str | None = None
    pci: str | None = None
    product: str | None = None
    # These are the numbers that other tools show. They identify nothing.
    index: int | None = None
    drm_card: str | None = None
    total: int | None = None
    free: int | None = None
    exporter: str | None = None
    holders: tuple[Holder, ...] = ()
    unified: bool = False
    # The total and free system memory that it could use, which counts only if it is unified.
    shared: tuple[int, int] | None = None

    @classmethod
    def unseen(cls, settings: GpuSettings) -> "Card | None":
        """A card with no reading. The shape of a UUID tells its vendor."""
        if settings.uuid is None:
            return None
        vendor: Vendor = "nvidia" if settings.uuid.count("-") > 1 else "amd"
        return cls(vendor, settings.uuid, settings.pci, exporter=settings.exporter)

    def with_shared_memory(self, override: bool | None) -> "Card":
        unified = self.unified if override is None else override
        if not unified or self.shared is None:
            return replace(self, unified=False) if self.unified else self
        # ROCm allocates from one pool only. Vulkan uses both, and `unified: true` says so.
        pools = ((self.total or 0, self.free or 0), self.shared)
        total, free = map(sum, zip(*pools, strict=True)) if override else max(pools)
        return replace(self, unified=True, total=total, free=free)

    @property
    def identity(self) -> str:
        return self.uuid or self.pci or self.drm_card or "unidentified"

    def is_named_by(self, settings: GpuSettings) -> bool:
        if settings.exporter != self.exporter:
            return False
        if settings.uuid and self.uuid:
            return settings.uuid == self.uuid
        return settings.pci is not None and settings.pci == self.pci
