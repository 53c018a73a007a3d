"""`check --probe` names each fault that is planted in a real llama-server, and only then."""

import asyncio
import json

import pytest

from tests.support.engines import REAL, RECENT, llama_server
from tests.support.processes import turnout

SOUND = (REAL / "thinking.jinja").read_text()
SHORT_REPLIES = {"context": {"max_output": 80}}
NO_REPAIRS = {"repair": ["broken_arguments", "schema_patterns"]}
# The tiny model cannot be relied on to call a tool or to read a result, whatever its template.
UP_TO_THE_MODEL = {"calls_tools", "uses_results"}


def changed(text, replacement):
    assert text in SOUND
    return SOUND.replace(text, replacement)


FAULTS = {
    "none": ({}, None, None),
    "no tools": (
        {"template": changed("if tools", "if false"), "model": NO_REPAIRS},
        *("sees_tools", "Allow `tools_in_prompt`"),
    ),
    "no calls": (
        {"template": changed("message.tool_calls or []", "[]"), "model": NO_REPAIRS},
        *("uses_results", "leaves out earlier calls"),
    ),
    "no switch": (
        {"template": changed("enable_thinking is defined and not enable_thinking", "false")},
        *("stops_thinking", "even when it is told not to"),
    ),
    "no schema": (
        {"model": {"overrides": {"response_format": None}}},
        "keeps_to_schema",
        "Given a",
    ),
    "no cache": ({"flags": ["--no-cache-prompt"]}, "reuses_cache", "--no-cache-prompt"),
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_planted_fault_is_named(lab, fault):
    planted, check, words = FAULTS[fault]
    (template := lab.folder / "template.jinja").write_text(planted.get("template", SOUND))
    flags = ["--chat-template-file", template, "-c", "2048", "-np", "1", "-t", "2"]
    async with llama_server(lab.folder, *flags, *planted.get("flags", ()), build=RECENT) as engine:
        proxy = await lab.proxy(engine, model=SHORT_REPLIES | planted.get("model", {}), poll="2s")
        command = ("check", "--probe", "--json", "--url", proxy.url)
        done = await asyncio.to_thread(turnout, *command, cwd=lab.folder)
    (card,) = json.loads(done.stdout)["models"]
    failed = {name for name, each in card["checks"].items() if each["verdict"] == "fails"}
    assert failed - UP_TO_THE_MODEL == {check} - UP_TO_THE_MODEL - {None}, card
    assert not check or (check in failed and words in json.dumps(card["checks"][check])), card
