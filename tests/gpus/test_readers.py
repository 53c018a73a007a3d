import json

import pytest

from proxy.gpus.amdgpu import AmdReader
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

    rtx, no_memory, radeon = json.loads(
        turnout("gpus", "--json", cwd=tmp_path, env=environment).stdout
    )

    assert (rtx["name"], rtx["uuid"], rtx["pci"]) == ("rtx", UUID, "0000:0a:00.0")
    assert (rtx["free_bytes"], rtx["total_bytes"]) == (10 * GIB, 24 * GIB)
    assert (no_memory["index"], no_memory["uuid"]) == (2, NVIDIA_UUIDS[2])
    assert (radeon["vendor"], radeon["free_bytes"]) == ("amd", 23 * GIB)


def test_a_bare_index_is_refused_with_the_cards_found(sysfs, tmp_path):
    sysfs.add("card1", "0000:04:00.0", "1a2b3c4d5e6f7081")
    (tmp_path / "routes.yaml").write_text("backends:\n  a: {url: 127.0.0.1:1, gpus: [0]}")
    environment = build_nvml_stub(tmp_path)
    result = turnout("check", cwd=tmp_path, env=environment)
    assert result.returncode == 1
    for expected in ("routes.yaml:2", UUID, "GPU-1a2b3c4d5e6f7081", "0000:04:00.0"):
        assert expected in result.stderr
    assert UUID in turnout("gpus", cwd=tmp_path, env=environment).stdout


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
