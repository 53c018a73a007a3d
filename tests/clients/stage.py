"""Running other people's programs as the manual says, each in a throwaway home."""

import asyncio
import re
import subprocess

from tests.support.engines import REAL, ROOT, clean_environment, installed


def recipe(heading, language, url):
    """The tests run the very lines that the manual gives."""
    page = (ROOT / "docs/clients.md").read_text().partition(f"## {heading}\n")[2]
    text = re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]
    return text.replace("http://127.0.0.1:4000", url)


class Home:
    def __init__(self, lab):
        self.lab, self.home, self.work = lab, lab.folder / "home", lab.folder / "work"
        self.home.mkdir()
        self.work.mkdir()

    async def run(self, *command, **environment):
        result = await asyncio.to_thread(
            subprocess.run,
            command,
            cwd=self.work,
            env=clean_environment(self.home) | environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        print(result.stdout, result.stderr)
        return result

    async def run_script(self, name, opening, *arguments):
        """One of those beside this file, after the lines that connect it."""
        (self.work / name).write_text(opening + (ROOT / "tests/clients" / name).read_text())
        if not (modules := self.work / "node_modules").exists():
            modules.symlink_to(installed("clients/node_modules"))
        program = "node/bin/node" if name.endswith(".mjs") else "python-clients/bin/python"
        return await self.run(installed(program), name, *arguments)


async def before_real_llama_servers(lab):
    """`qwen` thinks, `caller` is made to call a tool, and `minilm` embeds."""
    (folder := lab.folder / "models").mkdir()
    (folder / "qwen.gguf").symlink_to(installed("smollm2.gguf"))
    (folder / "minilm.gguf").symlink_to(installed("encoders/minilm.gguf"))
    command = [str(installed("llama/bin/llama-server")), "-t", "1", "--offline"]
    command += ["--chat-template-file", str(REAL / "thinking.jinja")]
    defaults = {"temperature": 0, "max_tokens": 40}
    caller = {"backends": "qwen", "overrides": {"tool_choice": "required"}, "reasoning": "off"}
    return await lab.proxy(
        folders={"path": str(folder), "command": command, "context": "4K"},
        models={"qwen": {"defaults": defaults}, "caller": caller | {"defaults": defaults}},
    )
