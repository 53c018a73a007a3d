"""Serving the page's own files."""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # No other page may frame the toggles, and this one can reach nothing but Turnout.
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def _route_to(path: str, file: Traversable, kind: str) -> Route:
    content = file.read_bytes()

    async def endpoint(request: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)

    return Route(path.removesuffix("/index.html"), endpoint)


def _routes_below(path: str, folder: Traversable) -> Iterator[Route]:
    for each in folder.iterdir():
        if each.is_dir():
            yield from _routes_below(f"{path}/{each.name}", each)
        elif kind := _MEDIA_TYPES.get(each.name.rpartition(".")[2]):
            yield _route_to(f"{path}/{each.name}", each, kind)


async def _without_the_slash(request: Request) -> Response:
    """The address is relative, so that it works under any prefix of a reverse proxy."""
    return RedirectResponse("../ui")


def page_routes() -> list[Route]:
    page = files("proxy.admin").joinpath("page")
    return [Route("/ui/", _without_the_slash), *_routes_below("/ui", page)]
