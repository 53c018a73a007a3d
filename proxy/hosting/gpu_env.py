"""Telling a server which cards are its own."""

import re
from collections.abc import Mapping, Sequence

from proxy.config.flags import RUNS_VLLM
from proxy.config.schema import BackendSettings
from proxy.gpus.cards import Card

# HIP obeys CUDA's variable too, so an inherited one can hide the card that was chosen.
_CARD_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
_CHOOSES_A_DEVICE = re.compile(r"GGML_VK_VISIBLE_DEVICES|LLAMA_ARG_DEVICE|--device|\s-dev\s")
# llama.cpp prints this as it starts.
SECOND_VULKAN_DEVICE = re.compile(r"ggml_vulkan: (?:Found [2-9]|1 = )|\bVulkan1\b")


def handles(cards: Sequence[Card]) -> str:
    """A few AMD chips have no UUID, and for those ROCm's own index is all there is."""
    return ",".join(card.uuid or str(card.index) for card in cards)


def with_cards(
    inherited: Mapping[str, str], cards: Sequence[Card], command: Sequence[str]
) -> dict[str, str]:
    if not cards:
        return dict(inherited)
    kept = {name: value for name, value in inherited.items() if name not in _CARD_VARIABLES}
    if cards[0].vendor == "amd":
        # Ray refuses to load without the second, which counts among the cards of the first.
        among_them = ",".join(map(str, range(len(cards))))
        return kept | {"ROCR_VISIBLE_DEVICES": handles(cards), "HIP_VISIBLE_DEVICES": among_them}
    # Before 0.24, vLLM takes only numbers. NVML counts in the order of the bus.
    if RUNS_VLLM.search(" ".join(command)) and all(card.index is not None for card in cards):
        indexes = ",".join(str(card.index) for card in cards)
        return kept | {"CUDA_VISIBLE_DEVICES": indexes, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return kept | {"CUDA_VISIBLE_DEVICES": handles(cards)}


def vulkan_warning(name: str, settings: BackendSettings) -> str | None:
    """Call this for a server that is known to be a Vulkan build."""
    told = " ".join((*(settings.command or ()), *settings.env))
    if not settings.place_on or _CHOOSES_A_DEVICE.search(told):
        return None
    return (
        f"backend {name} runs on Vulkan, which ignores the card that `place_on` picks. Give it "
        "fixed `gpus`, and choose the same card with `--device` or GGML_VK_VISIBLE_DEVICES"
    )
