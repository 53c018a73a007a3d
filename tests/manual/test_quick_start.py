"""The first commands of the manual, typed where it says: in the repository's folder."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.engines import ROOT
from tests.support.gguf_files import write_model
from tests.support.hub import hub_in_use
from tests.support.isolation import on_loopback_only


@on_loopback_only
@pytest.mark.parametrize("page", ["README.md", "docs/first-steps.md"])
async def test_each_serve_has_the_model_that_was_pulled(lab, monkeypatch, page):
    hub = await hub_in_use(lab, monkeypatch)
    file = hub.root / "ggml-org/SmolLM3-3B-GGUF/SmolLM3-Q4_K_M.gguf"
    write_model(file, shape={"block_count": 2})
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    script = re.sub(r".*(pip install|turnout launch).*", "", script)
    # `models` reads the config that `serve` would, and it ends by itself.
    script, serves = re.subn("turnout serve", "turnout models | grep SmolLM3-Q4_K_M", script)
    result = await asyncio.to_thread(
        subprocess.run, ["bash", "-ec", script], cwd=ROOT, capture_output=True, text=True
    )
    assert serves
    assert result.returncode == 0, result.stdout + result.stderr
