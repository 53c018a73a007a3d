"""Stand-ins for the two drivers: a sysfs tree, and a C library for the real NVML binding."""

import fcntl
import subprocess
from pathlib import Path

GIB = 1 << 30
NVIDIA_UUIDS = [f"GPU-11111111-2222-3333-4444-55555555555{n}" for n in range(3)]


class Sysfs:
    def __init__(self, root: Path):
        self.root = root
        (root / "class/drm").mkdir(parents=True, exist_ok=True)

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
        if driver == "amdgpu":
            node = self.root / "class/kfd/kfd/topology/nodes" / card.removeprefix("card")
            node.mkdir(parents=True)
            (node / "gpu_id").write_text(f"5{node.name}\n")
            place = int(pci.split(":")[1], 16) << 8
            (node / "properties").write_text(f"simd_count 192\ndomain 0\nlocation_id {place}\n")
        return device

    def hold(self, card, pid, size):
        """As the driver would show a process taking this much more."""
        process = self.root / "class/kfd/kfd/proc" / str(pid)
        process.mkdir(parents=True, exist_ok=True)
        with (self.root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            held = process / f"vram_5{card.removeprefix('card')}"
            held.write_text(str(size + (int(held.read_text()) if held.exists() else 0)))
            self.set_used(card, self.read(card, "mem_info_vram_used") + size)

    def read(self, card, name):
        return int((self.root / "class/drm" / card / "device" / name).read_text())

    def free(self, card):
        return self.read(card, "mem_info_vram_total") - self.read(card, "mem_info_vram_used")

    def card_with(self, uuid):
        files = self.root.glob("class/drm/card?/device/unique_id")
        return next(f.parent.parent.name for f in files if f"GPU-{f.read_text().strip()}" == uuid)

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
