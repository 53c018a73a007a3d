"""The names of a card that survive a reboot: its UUID and its PCI address."""

import re

_PCI = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{16}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")
_INDEX = re.compile(r"(?:card|gpu|cuda|hip|rocm|nvidia)?[\s:#]?\d{1,3}")

INDEX_REFUSAL = (
    "is a card's index, which differs between programs and can change at a reboot; "
    "name the card by its UUID or PCI address"
)
MIG_REFUSAL = (
    "is a MIG instance, which Turnout cannot read; name no card for this backend, and put the id "
    "in CUDA_VISIBLE_DEVICES under its `env`"
)


def canonical_pci(text: str) -> str | None:
    """`0000:0a:00.0`, from any of the ways that drivers and people write it."""
    match = _PCI.fullmatch(text.strip().lower())
    if not match:
        return None
    domain, bus, device, function = (int(part or "0", 16) for part in match.groups())
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function}"


def canonical_uuid(text: str) -> str | None:
    """`GPU-` and lower-case digits, as CUDA and ROCm both take it."""
    match = _UUID.fullmatch(text.strip().lower())
    return f"GPU-{match[1]}" if match else None


def is_index(text: str) -> bool:
    return all(_INDEX.fullmatch(part.strip()) for part in text.lower().split(","))


def is_mig_instance(text: str) -> bool:
    return bool(re.match(r"\s*mig-(?:gpu-)?[0-9a-f]{8}-", text.lower()))
