import asyncio

import pytest

from proxy.cli.llama_swap.conversion import Conversion
from proxy.config.loader import Startup
from tests.support.engines import ROOT
from tests.support.processes import serving, turnout


async def test_the_converted_file_serves_the_same_names_one_at_a_time(box, monkeypatch):
    box.install_llama_server(monkeypatch)
    monkeypatch.setenv("SWAP_KEY", "secret-key")
    for name in ("big", "small", "helper"):
        box.model(name, 1)
    peer, folder = await box.lab.server(models=["far"]), box.lab.folder
    text = (ROOT / "tests/data/llama-swap.yaml").read_text()
    (folder / "config.yaml").write_text(text.replace("http://127.0.0.1:9", peer.url))
    result = await asyncio.to_thread(turnout, "init", "--from", "config.yaml", cwd=folder)
    unconverted = await asyncio.to_thread(turnout, "check", "-c", "config.yaml", cwd=folder)
    assert "convert it: turnout init --from" in unconverted.stderr
    lost = [line.split()[0].rstrip(":") for line in result.stdout.splitlines()[1:-1]]
    assert lost == [
        "logRequests",
        "models.small:q4.unlisted",
        "models.helper.cmdStop",
        "models.broken",
    ]
    assert all(f"# - {each}" in (folder / "routes.yaml").read_text() for each in lost)
    config = Startup.from_file(folder / "routes.yaml").config
    assert [each.idle_stop for each in config.backends.values()] == [0, 600, 600, 0]
    assert (config.timeouts.start, config.backends["small:q4"].slots) == (400, 2)
    assert config.models["big:terse"].overrides == {
        **dict.fromkeys(("top_k", "top_p")),
        "chat_template_kwargs": {"enable_thinking": False},
    }

    async with serving(folder) as (program, url):
        client = await box.lab.client(url)
        assert (await client.chat(model="big")).status == 401
        client.http.headers["authorization"] = "Bearer secret-key"
        names = {"big", "gpt-4o", "big:terse", "small:q4", "helper", "far", "attic/far"}
        assert (await client.models()).keys() == names
        await program.says("helper is up")
        replies = [await client.chat(model=n) for n in ("gpt-4o", "big:terse", "small:q4", "far")]
        assert [r.content for r in replies] == ["I am big", "I am big", "I am small", "Paris."]
        assert await client.metric("backend_evictions_total", backend="big") == 1
        assert await client.metric("backend_stops_total") == 1
    starts = [(s["name"], s["context"], s["variables"].get("EXTRA")) for s in box.starts]
    assert starts == [("helper", 8192, None), ("big", 16384, "a=b"), ("small", 8192, None)]


@pytest.mark.parametrize(
    ("settings", "apart", "is_exact"),
    [
        ({}, ["abcd"], True),
        ({"groups": {"g": {"members": ["a", "b"]}}}, ["abcd"], True),
        ({"groups": {"g": {"members": ["a", "b"], "swap": False}}}, ["cd"], False),
        (
            {"groups": {"g": {"members": ["a", "b"], "exclusive": False, "persistent": True}}},
            ["ab", "cd"],
            True,
        ),
        ({"matrix": {"sets": {"one": "a | b"}}}, ["abcd"], True),
        (
            {"matrix": {"vars": {"x": "a"}, "sets": {"big": "x | b", "all": "+big & (c | d)"}}},
            ["ab", "cd"],
            False,
        ),
    ],
)
def test_what_never_ran_together_is_one_group(settings, apart, is_exact):
    models = {name: {"cmd": "server ${PORT}"} for name in "abcd"}
    for source in (settings, {"routing": {"router": {"settings": settings}}}):
        conversion = Conversion({"models": models, **source})
        groups = {name: each.get("group") for name, each in conversion.backends.items()}
        members = {"".join(n for n in groups if groups[n] == g) for g in groups.values() if g}
        assert (sorted(members), not conversion.lost) == (apart, is_exact)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("backends: {a: {url: 'http://127.0.0.1:1'}}", "give the config.yaml of llama-swap"),
        ("macros: {a: '${a}'}\nmodels: {m: {cmd: '${a}'}}", "refers to itself"),
        ("models: {m: {cmd: server}}", "models.m was left out"),
        ("models: [", "not valid YAML"),
    ],
)
def test_a_file_that_gives_nothing_to_serve_writes_nothing(tmp_path, text, words):
    (tmp_path / "config.yaml").write_text(text)
    result = turnout("init", "--from", "config.yaml", cwd=tmp_path)
    assert (result.returncode, words in result.stderr) == (1, True), result.stderr
    assert not (tmp_path / "routes.yaml").exists()


def test_defaults_limits_and_timeouts_keep_their_meaning():
    model = {"cmd": "llama-server -m m.gguf -np 2 --port ${PORT}", "healthCheckTimeout": 900}
    filters = {"setParams": {"max_tokens?": 64, "top_k": 3}}
    models = {"a": model | {"concurrencyLimit": 100, "filters": filters}}
    models["b"] = model | {"concurrencyLimit": 1}
    peers = {name: {"proxy": "http://127.0.0.1:1", "models": ["a", "c"]} for name in "xy"}
    conversion = Conversion({"models": models, "peers": peers, "listen": "0.0.0.0:9292"})
    a, b = conversion.backends["a"], conversion.backends["b"]
    assert (a.get("slots"), b["slots"], a["timeouts"]) == (None, 1, {"start": "900s"})
    assert conversion.models["a"]["defaults"] == {"max_tokens": 64}
    assert conversion.models["a"]["overrides"] == {"top_k": 3}
    assert conversion.models.keys() == {"a", "b", "x/a", "x/c", "y/a", "y/c"}
    assert conversion.top["listen"] == "0.0.0.0:9292"
    assert [each.partition(":")[0] for each in conversion.lost] == ["models.a.concurrencyLimit"]
