"""Writes the parts of the manual that come from the code: python -m tests.manual.update"""

import asyncio
import os
import tempfile
from pathlib import Path

from tests.manual import reference
from tests.manual.outputs import outputs, shape_of, with_outputs
from tests.support.engines import ROOT
from tests.support.lab import Lab

DOCS = ROOT / "docs"


async def stale_pages(lab):
    """Gives the text that each page should have, if it has another."""
    made = {"keys": reference.keys(), "commands": reference.commands()}
    made["metrics"] = await reference.metrics(lab)
    stale = {DOCS / f"{name}.md": text for name, text in made.items()}
    stale = {page: text for page, text in stale.items() if page.read_text() != text}
    found = await outputs(lab)
    for page in DOCS.glob("*.md"):
        if shape_of(text := with_outputs(page.read_text(), found)) != shape_of(page.read_text()):
            stale[page] = text
    return stale


async def main(folder):
    async with Lab(folder) as lab:
        for page, text in (await stale_pages(lab)).items():
            page.write_text(text)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        asyncio.run(main(Path(scratch)))
