import json
from dataclasses import replace

import pynvml
import pytest

from proxy.gpus import nvml, procfs
from proxy.gpus.amdgpu import AmdReader
from proxy.gpus.cards import Card, Holder
from proxy.gpus.exporters import cards_on_page
from tests.support.cards import GIB, NVIDIA_UUIDS, Sysfs, build_nvml_stub
from tests.support.processes import turnout

UUID = NVIDIA_UUIDS[0]


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_SYSFS", str(tmp_path / "sys"))
    return Sysfs(tmp_path / "sys")


def test_amd_cards_are_read_and_other_devices_are_not(sysfs):
    sysfs.add("card0", "0000:00:02.0", driver="i915")
    sysfs.add("card3", "0000:07:00.0", "8accafcdfee6fc4f", used=7 * GIB)
    (card,) = AmdReader().read()
    assert (card.uuid, card.pci, card.drm_card) == ("GPU-8accafcdfee6fc4f", "0000:07:00.0", "card3")
    assert (card.free, card.total) == (17 * GIB, 24 * GIB)


def test_a_suspended_amd_card_keeps_its_name_and_has_unknown_memory(sysfs):
    device = sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    reader = AmdReader()
    reader.read()
    (device / "unique_id").unlink()
    sysfs.set_used("card1", "[N/A]")
    (card,) = reader.read()
    assert (card.uuid, card.free) == ("GPU-1a2b3c4d5e6f7081", None)


@pytest.mark.parametrize("flags", [(), ("-DOLD",)])
def test_both_vendors_in_one_box_through_the_real_nvml_binding(sysfs, tmp_path, flags):
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081", used=GIB)
    (tmp_path / "routes.yaml").write_text("backends: {a: 127.0.0.1:1}\ngpus: {rtx: {pci: a:0.0}}")
    environment = build_nvml_stub(tmp_path, *flags)

    rtx, spark, radeon = json.loads(turnout("gpus", "--json", cwd=tmp_path, env=environment).stdout)

    assert (rtx["name"], rtx["uuid"], rtx["pci"]) == ("rtx", UUID, "0000:0a:00.0")
    assert (rtx["free_bytes"], rtx["total_bytes"]) == (10 * GIB, 24 * GIB)
    assert [(h["name"][:6], h["bytes"]) for h in rtx["holders"]] == [("python", 13 * GIB)]
    assert (spark["index"], spark["uuid"], spark["unified"]) == (2, NVIDIA_UUIDS[2], True)
    assert spark["total_bytes"] == procfs.system_memory()[0]
    assert (radeon["vendor"], radeon["free_bytes"]) == ("amd", 23 * GIB)


def test_amd_holders_from_rocm_and_from_any_drm_client_count_once(sysfs, tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "PROC", tmp_path / "proc")
    sysfs.add("card1", "0000:04:00.0")
    sysfs.hold("card1", 10, 3 * GIB)
    for pid, name, client, memory in (
        (10, "python3", 1, "drm-memory-vram:\t3145728 KiB"),
        (11, "vulkan-app", 2, f"drm-resident-vram:\t{GIB}"),
        (12, "its-child", 2, f"drm-resident-vram:\t{GIB}"),
    ):
        process = procfs.PROC / str(pid)
        for folder in ("fd", "fdinfo"):
            (process / folder).mkdir(parents=True)
        (process / "comm").write_text(name)
        (process / "cmdline").write_text(
            "x\0/opt/ComfyUI/main.py\0--key\0secret" if pid == 10 else ""
        )
        (process / "fd/5").symlink_to("/dev/dri/renderD128")
        (process / "fdinfo/5").write_text(
            f"drm-pdev:\t0000:04:00.0\ndrm-client-id:\t{client}\n{memory}"
        )
    (card,) = AmdReader().read()
    assert card.index == 0
    assert [(h.pid, h.name, h.size) for h in card.holders] == [
        (10, "python3 ComfyUI/main.py", 3 * GIB),
        (11, "vulkan-app", GIB),
    ]


@pytest.mark.parametrize(
    ("vram", "sensor", "override", "free"),
    [
        *((1, None, None, 40), (1, None, False, 1), (1, None, True, 41)),
        *((16, None, None, 16), (16, "vddnb", None, 40), (124, "vddnb", None, 124)),
    ],
)
def test_an_apu_has_its_larger_pool_or_both_if_it_is_told(
    sysfs, tmp_path, monkeypatch, vram, sensor, override, free
):
    monkeypatch.setattr(procfs, "PROC", tmp_path)
    (tmp_path / "meminfo").write_text(f"MemTotal: {128 << 20} kB\nMemAvailable: {40 << 20} kB\n")
    device = sysfs.add("card1", "0000:c5:00.0", total=vram * GIB)
    (device / "mem_info_gtt_total").write_text(str(120 * GIB))
    (device / "mem_info_gtt_used").write_text(str(20 * GIB))
    if sensor:
        (device / "hwmon/hwmon3").mkdir(parents=True)
        (device / "hwmon/hwmon3/in1_label").write_text(f"{sensor}\n")
    assert AmdReader().read()[0].with_shared_memory(override).free == free * GIB


def test_a_bare_index_is_refused_with_the_cards_found(sysfs, tmp_path):
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    (tmp_path / "routes.yaml").write_text("backends:\n  a: {url: 127.0.0.1:1, gpus: [0]}")
    environment = build_nvml_stub(tmp_path)
    result = turnout("check", cwd=tmp_path, env=environment)
    assert result.returncode == 1
    for expected in ("routes.yaml:2", UUID, "GPU-1a2b3c4d5e6f7081", "0000:04:00.0"):
        assert expected in result.stderr
    assert UUID in turnout("gpus", cwd=tmp_path, env=environment).stdout


@pytest.mark.parametrize("section", ["backends: {a: {url: x, gpus: [%s]}}", "gpus: {a: %s}"])
def test_a_mig_instance_is_refused_with_what_to_do(tmp_path, section):
    (tmp_path / "routes.yaml").write_text(section % UUID.replace("GPU", "MIG"))
    assert "is a MIG instance, which Turnout cannot read" in turnout("check", cwd=tmp_path).stderr


def test_an_idle_laptop_card_is_let_go_and_is_not_woken(sysfs, monkeypatch):
    calls, holders = [], []
    for name in ("nvmlInit", "nvmlShutdown"):
        monkeypatch.setattr(pynvml, name, lambda name=name: calls.append(name))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 1)
    card = Card("nvidia", UUID, "0000:01:00.0", index=0)
    monkeypatch.setattr(nvml, "_read_card", lambda *_: replace(card, holders=tuple(holders)))
    power = sysfs.root / "bus/pci/devices/0000:01:00.0/power"
    power.mkdir(parents=True)
    reader = nvml.NvmlReader()

    def calls_when(status, suspended_time, **options):
        (power / "runtime_status").write_text(f"{status}\n")
        (power / "runtime_suspended_time").write_text(f"{suspended_time}\n")
        calls.clear()
        assert reader.read(**options)[0].uuid == UUID
        return calls

    assert calls_when("active", 0) == ["nvmlInit"]  # as on a desktop
    assert calls_when("active", 500) == ["nvmlShutdown"]
    assert calls_when("active", 500) == []
    assert calls_when("active", 500, urgent=True) == ["nvmlInit", "nvmlShutdown"]
    assert calls_when("suspended", 900, urgent=True) == []
    holders.append(Holder(1, "game", GIB))
    assert calls_when("active", 900) == ["nvmlInit"]


@pytest.mark.parametrize("label", ["UUID", "uuid"])
def test_dcgm_exporter(label):
    labels = f'{{gpu="0",{label}="{UUID}",pci_bus_id="00000000:0A:00.0",modelName="RTX"}}'
    page = "# HELP x\nDCGM_FI_DEV_FB_FREE{broken\n" + "".join(
        f"DCGM_FI_DEV_FB_{name}{labels} {mib}\n"
        for name, mib in (("FREE", 1024), ("USED", 23040), ("RESERVED", 512))
    )
    (card,) = cards_on_page(page, "u")
    assert (card.uuid, card.pci, card.free, card.total) == (UUID, "0000:0a:00.0", GIB, 24 * GIB)


@pytest.mark.parametrize(("collected", "free"), [(1, 2 * GIB), (0, None)])
def test_nvidia_gpu_exporter(collected, free):
    page = f"""\
nvidia_smi_last_collect_success {collected}
nvidia_smi_memory_free_bytes{{uuid="{UUID[4:]}"}} 2.147483648e+09
nvidia_smi_gpu_info{{index="0",name="RTX",pci_bus_id="00000000:0A:00.0",uuid="{UUID[4:]}"}} 1
"""
    (card,) = cards_on_page(page, "u")
    assert (card.uuid, card.pci, card.free) == (UUID, "0000:0a:00.0", free)


@pytest.mark.parametrize(("size", "free"), [(24 * GIB, 20 * GIB), (0, None)])
def test_node_exporter(size, free):
    page = f"""\
node_drm_memory_vram_size_bytes{{card="card3"}} {size}
node_drm_memory_vram_used_bytes{{card="card3"}} {4 * GIB}
node_drm_card_info{{card="card3",unique_id="1a2b3c4d5e6f7081",vendor="amd"}} 1
"""
    (card,) = cards_on_page(page, "u")
    assert (card.uuid, card.free) == ("GPU-1a2b3c4d5e6f7081", free)
