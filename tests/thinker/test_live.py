"""The real thinker as a user meets it: `turnout serve --folder`, and other people's programs."""

import asyncio
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.client import user
from tests.support.engines import RECENT, ROOT, clean_environment, installed, thinker_server
from tests.support.processes import TURNOUT, serving, turnout
from tests.support.thinker import is_polluted

MODEL = "SmolLM3-3B"
PROBLEM = (
    "A pen costs $3, and a notebook costs $8 more than a pen. Mia buys 6 pens and 6 notebooks, has "
    "a voucher for $3, and pays with $200. How much change does she get?"
)


async def output_of(command, folder):
    done = await asyncio.to_thread(
        subprocess.run,
        command,
        cwd=folder,
        env=clean_environment(folder),
        capture_output=True,
        text=True,
        timeout=900,
    )
    print(done.stdout, done.stderr)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_a_folder_serves_clients_an_agent_and_the_probe(lab, model_file):
    """One start serves all three, since the model is slow to load and to read its first prompt."""
    (models := lab.folder / "models").mkdir()
    (models / model_file.name).symlink_to(model_file)
    (elsewhere := lab.folder / "elsewhere").mkdir()
    path = f"{installed(f'{RECENT}/bin')}:{os.defpath}"
    environment = {"PATH": path, "HOME": str(lab.folder), "LLAMA_ARG_THREADS": str(os.cpu_count())}
    async with serving(lab.folder, "--folder", "models", env=environment) as (_, url):
        create = (await lab.client(url)).sdk().chat.completions.create
        for limit in (24, 100, 300):
            asked = {"messages": [user(PROBLEM)], "max_tokens": limit, "temperature": 0}
            reply = await create(model=MODEL, **asked)
            print(limit, repr(answer := reply.choices[0].message.content))
            assert answer.strip() and not is_polluted(answer)
            assert reply.usage.completion_tokens > limit or limit == 300
        assert "119" in answer

        agent = [
            installed("python-clients/bin/python"),
            ROOT / "tests/thinker/agent.py",
            url,
            MODEL,
        ]
        assert "17" in await output_of(agent, elsewhere)

        probe = [*TURNOUT, "check", "--probe", "--json", "--url", url]
        (card,) = json.loads(await output_of(probe, elsewhere))["models"]
    verdicts = {name: each["verdict"] for name, each in card["checks"].items()}
    assert set(verdicts.values()) <= {"ok", "repaired"}, card
    assert (verdicts["thinks"], verdicts["uses_results"]) == ("ok", "repaired")
    assert card["template"]["switch_changes_start"]


async def test_with_a_steady_prompt_it_still_knows_its_folder_and_the_date(lab, engine):
    model = {"steady_prompt": True, "reasoning": "off", "defaults": {"temperature": 0}}
    proxy = await lab.proxy(engine, model=model)
    proxy.http.timeout = None
    for folder, day, limit in (("alpha", 3, 1), ("beta", 4, 1), ("orchard", 17, 40)):
        system = (
            "You are a coding agent that works in the user's terminal. Answer briefly, and never "
            f"guess a fact that you were not given.\nWorking directory: /srv/{folder}\n"
            f"Today's date: {day} March 2031\nBefore you change a file, read it. Keep to the style "
            "of the code around it, and run the tests afterwards."
        )
        question = user("What is your working directory, and what is today's date?")
        reply = await proxy.chat(
            [{"role": "system", "content": system}, question], max_tokens=limit
        )
    assert "moved 2 lines" in await proxy.timeline_of(reply)
    assert all(each in reply.content for each in ("/srv/orchard", "17", "2031")), reply.content


async def test_the_estimate_is_near_what_the_server_holds(tmp_path, model_file):
    path = {"PATH": str(installed(f"{RECENT}/bin"))}
    result = turnout("fit", model_file, "--context", 8192, "--json", cwd=tmp_path, env=path)
    estimate = json.loads(result.stdout)
    async with thinker_server(tmp_path) as server:
        status = Path(f"/proc/{server.program.process.pid}/status").read_text()
    resident = int(re.search(r"VmRSS:\s+(\d+)", status)[1]) << 10
    print(estimate, resident)
    assert estimate["weights_bytes"] == pytest.approx(model_file.stat().st_size, rel=0.01)
    assert estimate["total_bytes"] == pytest.approx(resident, rel=0.1)
