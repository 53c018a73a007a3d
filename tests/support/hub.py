"""A Hugging Face hub on loopback, which serves the files of a folder."""

import asyncio
import hashlib
import os
from functools import cache

from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route, Router

COMMIT = "c" * 40
TOKEN = "hf_secret"


@cache
def _sha256(path, written):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _refusal(status, code):
    return JSONResponse({"error": code}, status, {"x-error-code": code})


class Hub:
    """`ROOT/OWNER/NAME` is a repository. As on the real hub, a file is on another address."""

    def __init__(self, root):
        self.root = root
        self.gated = set()
        self.fetches = []  # Each has a file's name and the range that was asked for.
        self.stalls_after = None  # The next download hangs after so many bytes.
        self.claimed_sizes = {}
        self.claimed_checksum = None
        routes = {
            "/api/models/{owner}/{name}": self._listing,
            "/{owner}/{name}/resolve/{revision}/{file:path}": self._resolve,
            "/storage/{owner}/{name}/{file:path}": self._content,
        }
        self.app = Router([Route(path, each) for path, each in routes.items()])

    async def start(self, lab):
        self.url = (await lab.serve(self.app)).url
        self._storage = (await lab.serve(self.app)).url
        return self

    def _folder(self, request: Request):
        return self.root / request.path_params["owner"] / request.path_params["name"]

    def _size(self, path):
        return self.claimed_sizes.get(path.name) or path.stat().st_size

    async def _listing(self, request):
        if not (folder := self._folder(request)).exists():
            return _refusal(401, "RepoNotFound")
        files = [
            {"rfilename": str(each.relative_to(folder)), "size": self._size(each)}
            for each in sorted(folder.rglob("*"))
            if each.is_file()
        ]
        name = str(folder.relative_to(self.root))
        return JSONResponse({"id": name, "sha": COMMIT, "siblings": files})

    async def _resolve(self, request):
        path = (folder := self._folder(request)) / request.path_params["file"]
        if folder.name in self.gated and TOKEN not in request.headers.get("authorization", ""):
            return _refusal(401, "GatedRepo")
        checksum = self.claimed_checksum or _sha256(path, path.stat().st_mtime_ns)
        headers = {
            "location": f"{self._storage}/storage/{path.relative_to(self.root)}",
            "x-repo-commit": COMMIT,
            "x-linked-etag": f'"{checksum}"',
            "x-linked-size": str(self._size(path)),
        }
        return Response(status_code=302, headers=headers)

    async def _content(self, request):
        assert "authorization" not in request.headers
        path = self._folder(request) / request.path_params["file"]
        if request.method == "GET":
            self.fetches.append((path.name, request.headers.get("range")))
        if self.stalls_after is None or "range" in request.headers or request.method == "HEAD":
            return FileResponse(path)
        with path.open("rb") as file:
            start, self.stalls_after = file.read(self.stalls_after), None

        async def stalling():
            yield start
            await asyncio.Event().wait()

        return StreamingResponse(stalling(), headers={"content-length": str(self._size(path))})


async def hub_in_use(lab, monkeypatch):
    """Programs that the test starts pull from it, into a home of their own."""
    hub = await Hub(lab.folder / "hub").start(lab)
    for name in [each for each in os.environ if each.startswith(("HF_", "XDG_CACHE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HOME", str(lab.folder / "home"))
    return hub
