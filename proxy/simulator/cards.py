"""Simulated cards, shown as dcgm-exporter would show them."""

from dataclasses import dataclass

from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send


@dataclass
class SimulatedCard:
    uuid: str
    total_mib: int
    used_mib: int


@dataclass
class SimulatedExporter:
    cards: list[SimulatedCard]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lines = []
        for index, card in enumerate(self.cards):
            labels = (
                f'gpu="{index}",UUID="{card.uuid}",pci_bus_id="00000000:{index + 1:02X}:00.0",'
                'modelName="Simulated card"'
            )
            lines.append(f"DCGM_FI_DEV_FB_FREE{{{labels}}} {card.total_mib - card.used_mib}\n")
            lines.append(f"DCGM_FI_DEV_FB_USED{{{labels}}} {card.used_mib}\n")
        await PlainTextResponse("".join(lines))(scope, receive, send)
