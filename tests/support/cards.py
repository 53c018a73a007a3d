"""Stand-ins for the two drivers: a sysfs tree, and a C library for the real NVML binding."""

import subprocess
from pathlib import Path

GIB = 1 << 30
NVIDIA_UUIDS = [f"GPU-11111111-2222-3333-4444-55555555555{n}" for n in range(3)]


class Sysfs:
    def __init__(self, root: Path):
        self.root = root
        (root / "class/drm").mkdir(parents=True)

    def add(self, card, pci, unique_id=None, total=24 * GIB, used=0, driver="amdgpu"):
        device = self.root / "devices/pci0000:00" / pci
        device.mkdir(parents=True)
        (device / "uevent").write_text(f"DRIVER={driver}\nPCI_SLOT_NAME={pci}\n")
        (device / "mem_info_vram_total").write_text(f"{total}\n")
        if unique_id:
            (device / "unique_id").write_text(f"{unique_id}\n")
        for name in (card, f"{card}-DP-1"):
            (self.root / "class/drm" / name).mkdir()
            (self.root / "class/drm" / name / "device").symlink_to(device)
        self.set_used(card, used)
        return device

    def set_used(self, card, used):
        device = self.root / "class/drm" / card / "device"
        (device / "next").write_text(f"{used}\n")
        (device / "next").replace(device / "mem_info_vram_used")


def build_nvml_stub(folder: Path, *flags):
    """Returns the environment in which a fresh process finds it."""
    source = Path(__file__).with_name("nvml_stub.c")
    library = folder / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}
