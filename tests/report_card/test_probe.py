"""`check --probe` as a real process, over simulated servers with faults planted in them."""

import asyncio
import json

import pytest

from proxy.simulator.model import Script
from tests.support.lab import config_text
from tests.support.processes import free_port, turnout
from tests.support.templates import StrictServer, chat_template
from tests.support.wire import as_json

CALL = ("gate_code", {"gate": "north"})


def sensible(template, answer="Paris.", thought="Hm.", obeys_schemas=True):
    """A model that does the right thing with what its prompt shows."""

    def script(body):
        prompt = template(body)
        if body.get("response_format") and obeys_schemas:
            return Script("", json.dumps({"seat_of_government": "Paris", "stars": 3}))
        if "4721" in prompt and prompt.count('north"') + prompt.count("north\\") > 0:
            return Script(thought, "It is 4721.")
        if "TOOL " in prompt:
            return Script(thought, "", calls=[CALL])
        if "<tools>" in prompt:
            call = json.dumps(dict(zip(("name", "arguments"), CALL, strict=True)))
            return Script(thought, f"<tool_call>{call}</tool_call>")
        return Script(thought, answer)

    return script


async def planted(lab, engine="llamacpp", template=None, caches=True, **model):
    template = template or chat_template()
    script = sensible(template, **model)
    return await lab.server(engine, script, template=template, keeps_last_prompt=caches)


async def probe(lab, *arguments, config=None, **environment):
    if config:
        (lab.folder / "routes.yaml").write_text(config_text({"listen": free_port(), **config}))
    command = ("check", "--probe", *arguments)
    return await asyncio.to_thread(turnout, *command, cwd=lab.folder, env=environment)


def not_plainly_sound(done):
    """For each backend, the checks with any verdict but `ok`."""
    cards = json.loads(done.stdout)["models"]
    return {
        card["backend"]: {
            n: c["verdict"] for n, c in card["checks"].items() if c["verdict"] != "ok"
        }
        for card in cards
    }


async def test_each_fault_is_named_and_a_sound_server_raises_no_alarm(lab):
    thinks_on = {"thought": "", "answer": "<think>Hm.</think>Paris."}
    servers = {
        "sound": await planted(lab),
        "no tools": await planted(lab, template=chat_template(tools=False)),
        "no calls": await planted(lab, template=chat_template(calls=False)),
        "no switch": await planted(lab, template=chat_template(switch=False), **thinks_on),
        "no schema": await planted(lab, obeys_schemas=False),
        "no cache": await planted(lab, caches=False),
        "nonsense": await planted(lab, answer="666666"),
        "marker": await planted(lab, answer="Paris.<|im_end|>"),
        "plain": await planted(lab, "vllm", thought=""),
    }
    done = await probe(lab, "--json", config={"backends": servers, "clients": {"x": "k"}})
    assert done.returncode == 0, done.stderr
    assert not_plainly_sound(done) == {
        "sound": {},
        "no tools": {
            "sees_tools": "repaired",
            "calls_tools": "repaired",
        },
        "no calls": {"uses_results": "repaired"},
        "no switch": {"thinks": "repaired", "stops_thinking": "fails"},
        "no schema": {"keeps_to_schema": "fails"},
        "no cache": {"reuses_cache": "fails"},
        "nonsense": {"answers": "fails"},
        "marker": {"answers": "fails"},
        "plain": dict.fromkeys(("thinks", "stops_thinking"), "not_applicable")
        | {"reuses_cache": "unknown"},
    }


async def test_the_card_says_what_turnout_does_and_what_to_change(lab):
    servers = {
        "a": await planted(lab, template=chat_template(tools=False, calls=False)),
        "embed": await lab.server("ollama", models=["vectors"]),
        "strict": await lab.enter(StrictServer("vllm", ["strict"]).running()),
        "r1": await lab.server("openai", Script("", "hm</think>Paris."), models=["r1"]),
    }
    servers["embed"].replaced_routes["/v1/chat/completions"] = as_json({"error": "no chat"}, 400)
    done = await probe(lab, config={"backends": servers, "model_defaults": {"repair": ["call_id"]}})
    cards = {b.partition("\n")[0]: " ".join(b.split()) for b in done.stdout.split("\n\n")}
    for name, words in (
        (
            "sim on a",
            "Sees tools NO Tools are left out of its prompt. You: Allow `tools_in_prompt`",
        ),
        ("sim on a", "leaves out earlier calls. Given a result, it wrote"),
        ("sim on a", "Window 32,768 tokens a request; the Hermes agent needs 64,000"),
        ("vectors on embed", "It serves embeddings or rankings, not chat."),
        ("strict on strict", "Reads histories NO It refuses a late system message"),
        ("r1 on r1", "You: Set `reasoning: {opened: true}` on the model."),
        ("r1 on r1", "Set `context` on the backend."),
    ):
        assert words in cards[name]
    assert "Checking whether it uses the result (6 of 9)" in done.stderr


async def test_a_running_turnout_needs_no_file(lab):
    wanted, other = await planted(lab), await lab.server(models=["other"])
    proxy = await lab.proxy(wanted, other, admin_key="secret", clients={"x": "k"})
    refused = await probe(lab, "--url", proxy.url)
    assert (refused.returncode, "TURNOUT_ADMIN_KEY" in refused.stderr) == (1, True)
    done = await probe(lab, "sim", "--url", proxy.url, "--json", TURNOUT_ADMIN_KEY="secret")
    assert (not_plainly_sound(done), len(other.requests)) == ({"a": {}}, 0)
    astray = await probe(lab, "--url", wanted.url)
    assert (astray.returncode, "is not Turnout" in astray.stderr) == (1, True)
    mistyped = await probe(lab, "sin", "--url", proxy.url, TURNOUT_ADMIN_KEY="secret")
    assert (mistyped.returncode, "sim" in mistyped.stderr) == (1, True)


@pytest.mark.parametrize("named", [False, True])
async def test_it_fails_when_a_model_cannot_be_tried(lab, named):
    server, spare = await lab.server(), await planted(lab)
    await server.stop()
    config = {"backends": {"a": server}}
    if named:  # Its fallback must not answer in its place.
        config = {"backends": {"a": server, "b": spare}}
        config["models"] = {"gone": {"backends": "a", "fallback": "sim"}, "sim": "b"}
    done = await probe(lab, config=config)
    assert (done.returncode, "Not every model" in done.stderr) == (1, True)
