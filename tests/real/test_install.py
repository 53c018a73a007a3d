"""Installed outside the checkout, as a user would."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.engines import ROOT
from tests.support.processes import Program, serving


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True)


def as_wheel(folder):
    """From only the files that the Dockerfile copies."""
    folder.mkdir()
    for names in re.findall(r"^COPY (\w.*) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        run("cp", "-r", *names.split(), folder, cwd=ROOT)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, folder)
    return next(folder.glob("*.whl"))


def as_git_url(folder):
    listed = subprocess.check_output(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        run(*git, *step, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
async def test_demo_and_serve_work(lab, package):
    folder, programs = lab.folder, lab.folder / "env" / "bin"
    run(sys.executable, "-m", "venv", folder / "env")
    run(
        programs / "pip",
        "install",
        "-q",
        "-c",
        ROOT / "constraints.txt",
        package(folder / "source"),
    )
    with Program(
        [programs / "turnout", "demo", "--listen", "127.0.0.1:0"], folder / "log", cwd=folder
    ) as demo:
        await demo.says(r'content: +"The capital of France is Paris."')
    server = await lab.server()
    async with serving(folder, "--backend", server.url, command=[programs / "turnout"]) as (_, url):
        client = await lab.client(url)
        assert (await client.chat()).content == "Paris."
        assert (await client.http.get("/ui/vendor/markdown-it.min.js")).status_code == 200
    assert len(list(folder.glob("env/lib/*/site-packages/proxy/cluster/*.lua"))) == 3
    (folder / "routes.yaml").write_text(
        f"backends: {{a: {server.url}}}\ncluster: valkey://127.0.0.1:1"
    )
    refusal = subprocess.run([programs / "turnout", "check"], cwd=folder, capture_output=True)
    assert b"pip install 'turnout[cluster]'" in refusal.stderr
    shutil.rmtree(folder / "env")
