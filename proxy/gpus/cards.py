"""One reading of one card."""

from dataclasses import dataclass
from typing import Literal

from proxy.config.schema import GpuSettings

Vendor = Literal["nvidia", "amd"]


@dataclass(frozen=True, slots=True)
class Card:
    vendor: Vendor
    uuid: str | None = None
    pci: str | None = None
    product: str | None = None
    # The numbers that other tools show. They identify nothing.
    index: int | None = None
    drm_card: str | None = None
    total: int | None = None
    free: int | None = None
    exporter: str | None = None

    @property
    def identity(self) -> str:
        return self.uuid or self.pci or self.drm_card or "unidentified"

    def is_named_by(self, settings: GpuSettings) -> bool:
        if settings.exporter != self.exporter:
            return False
        if settings.uuid and self.uuid:
            return settings.uuid == self.uuid
        return settings.pci is not None and settings.pci == self.pci
