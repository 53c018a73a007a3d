"""What /proc and /sys say about this machine."""

import os
import re
from pathlib import Path

PROC = Path("/proc")


def sysfs() -> Path:
    return Path(os.environ.get("TURNOUT_SYSFS", "/sys"))


def text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number_in(path: Path) -> int | None:
    text = text_of(path)
    return int(text) if text.isdecimal() else None


def main_memory() -> int:
    """Windows has no such call, but no server is started there."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def system_memory() -> tuple[int, int] | None:
    """Total and available bytes."""
    sizes = dict(re.findall(r"(MemTotal|MemAvailable):\s+(\d+) kB", text_of(PROC / "meminfo")))
    if len(sizes) < 2:
        return None
    return int(sizes["MemTotal"]) << 10, int(sizes["MemAvailable"]) << 10


def process_name(pid: int) -> str:
    """The name includes the script, since `python` says little.

    Other arguments may hold secrets.
    """
    name = text_of(PROC / str(pid) / "comm") or "unknown process"
    arguments = text_of(PROC / str(pid) / "cmdline").split("\0")
    script = next((word for word in arguments[1:4] if word.endswith(".py")), None)
    return f"{name} {'/'.join(Path(script).parts[-2:])}" if script else name


def parent_of(pid: int) -> int:
    """It is 0 for a process that has ended."""
    fields = text_of(PROC / str(pid) / "stat").rpartition(")")[2].split()
    return int(fields[1]) if len(fields) > 1 else 0
