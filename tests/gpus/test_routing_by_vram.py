import signal

from proxy.gpus.amdgpu import AmdReader
from proxy.simulator.cards import SimulatedCard, SimulatedExporter
from tests.support.cards import GIB, NVIDIA_UUIDS, Sysfs, build_nvml_stub
from tests.support.lab import config_text
from tests.support.processes import serving
from tests.support.waiting import until

FREE = "gpu_memory_free_bytes"


async def two_radeons(lab, monkeypatch, *, model, a=()):
    monkeypatch.setenv("TURNOUT_SYSFS", str(lab.folder / "sys"))
    sysfs = Sysfs(lab.folder / "sys")
    sysfs.add("card1", "0000:04:00.0", used=23 * GIB)
    sysfs.add("card3", "0000:07:00.0", "8accafcdfee6fc4f", used=10 * GIB)
    proxy = await lab.proxy(
        gpus={"left": {"pci": "04:00.0"}},
        backends={
            "a": {"url": await lab.server(), "gpus": ["left"], **dict(a)},
            "b": {"url": await lab.server(), "gpus": ["GPU-8ACCAFCDFEE6FC4F"]},
        },
        model=model,
        gpu_readers=lambda: [AmdReader()],
    )
    await proxy.until_metric(FREE, GIB, gpu="left")
    return sysfs, proxy


async def test_free_vram_follows_the_live_reading(lab, monkeypatch):
    sysfs, proxy = await two_radeons(lab, monkeypatch, model={"strategy": "free_vram"})
    assert [(await proxy.chat()).backend for _ in range(2)] == ["b", "b"]
    sysfs.set_used("card1", 2 * GIB)
    await proxy.until_metric(FREE, 22 * GIB, gpu="left")
    assert (await proxy.chat()).backend == "a"


async def test_a_nearly_full_card_serves_unless_there_is_a_floor(lab, monkeypatch):
    _, proxy = await two_radeons(lab, monkeypatch, model={"strategy": "ordered"})
    assert (await proxy.chat()).backend == "a"


async def test_min_free_vram_excludes_but_an_unknown_reading_does_not(lab, monkeypatch):
    model = {"backends": ["a"]}
    sysfs, proxy = await two_radeons(lab, monkeypatch, model=model, a={"min_free_vram": "2GiB"})
    reply = await proxy.chat()
    assert reply.status == 503
    assert (
        "a: 1.0 GiB of VRAM is free, under its min_free_vram of 2.0 GiB" in reply.error["message"]
    )
    sysfs.set_used("card1", "[N/A]")
    await proxy.until_metric(FREE, 0, gpu="left")
    assert (await proxy.chat()).status == 200


async def test_remote_cards_count_by_the_tightest_and_go_unknown_with_their_exporter(lab, caplog):
    cards = [
        SimulatedCard(u, 24576, used)
        for u, used in zip(NVIDIA_UUIDS, (0, 23552, 12288), strict=True)
    ]
    exporter = await lab.serve(SimulatedExporter(cards))
    proxy = await lab.proxy(
        gpus={f"g{n}": {"uuid": card.uuid, "exporter": exporter} for n, card in enumerate(cards)},
        backends={
            "a": {"url": await lab.server(), "gpus": ["g0", "g1"]},
            "b": {"url": await lab.server(), "gpus": ["g2"]},
        },
        model={"strategy": "free_vram"},
    )
    await proxy.until_metric(FREE, 12 * GIB, gpu="g2")
    assert (await proxy.chat()).backend == "b"
    exporter.abort()
    await proxy.until_metric(FREE, 0)
    assert (await proxy.chat()).status == 200
    await until(lambda: "gives no reading" in caplog.text)


async def test_a_hung_driver_stalls_neither_requests_nor_other_cards_nor_the_exit(lab):
    folder = lab.folder
    sysfs = Sysfs(folder / "sys")
    sysfs.add("card1", "0000:04:00.0")
    backend = {"url": await lab.server(), "gpus": ["rtx"], "min_free_vram": "1GiB"}
    config = {"gpus": {"rtx": NVIDIA_UUIDS[0], "amd": "04:00.0"}, "backends": {"a": backend}}
    (folder / "routes.yaml").write_text(config_text(config))
    environment = build_nvml_stub(folder)
    environment |= {"NVML_STUB_HANG": str(folder / "hang"), "TURNOUT_SYSFS": str(sysfs.root)}
    async with serving(folder, env=environment) as (program, url):
        client = await lab.client(url)
        await client.until_metric(FREE, 10 * GIB, gpu="rtx")
        (folder / "hang").touch()
        await program.says("NVML gives no reading")
        sysfs.set_used("card1", 4 * GIB)
        await client.until_metric(FREE, 20 * GIB, gpu="amd")
        assert await client.metric(FREE, gpu="rtx") == 0
        assert (await client.chat()).content == "Paris."
        program.process.send_signal(signal.SIGTERM)
        assert await program.exit_status() == 0
