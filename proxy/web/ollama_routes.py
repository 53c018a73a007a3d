"""The routes of Ollama's API that Turnout answers by itself."""

import time
from collections import deque
from dataclasses import dataclass, field
from hashlib import sha256

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from proxy.apis.fields import Fields
from proxy.apis.ollama.writer import timestamp
from proxy.config.capabilities import Capability
from proxy.core.clock import Clock
from proxy.core.errors import ApiError
from proxy.core.jsonio import Json
from proxy.fleet.catalog import Model, Target
from proxy.fleet.fleet import Fleet
from proxy.web.access import Gate
from proxy.web.info_routes import json_reply, small_body
from proxy.web.models import STARTED, allowed_model, visible_names
from proxy.web.ollama_pull import OllamaPull

# Turnout follows this version's API. Clients compare it with the least that they need.
_VERSION = "0.24.0"
_FOR_EVER = 100 * 365 * 86400
_UNKNOWN = "unknown"
_MOST_DETECTORS = 100
_SECONDS_BETWEEN_TRIES = 2.0
_SPELLINGS = {Capability.INFILL: "insert"}


def _tagged(name: str) -> str:
    """Some clients add the tag before they look a name up."""
    return name if ":" in name else f"{name}:latest"


def _architecture(model: Model) -> str:
    files = (target.backend.command.estimator for target in model.targets)
    otherwise = str(_told_by_ollama(model).get("family") or _UNKNOWN)
    return next((each.model.architecture for each in files if each), otherwise)


def _told_by_ollama(model: Model) -> Json:
    return next(filter(None, (target.facts.details for target in model.targets)), {})


def _details(model: Model) -> Json:
    family = _architecture(model)
    told = _told_by_ollama(model)
    return {
        "parent_model": "",
        "format": "gguf",
        "family": family,
        "families": [family],
        **{name: str(told.get(name, "")) for name in ("parameter_size", "quantization_level")},
    }


def _capabilities(model: Model) -> list[str]:
    writes = not model.targets or not all(
        model.lacks(target, Capability.COMPLETION) for target in model.targets
    )
    return ["completion"] * writes + [_SPELLINGS.get(each, each) for each in model.usable]


def _entry(name: str, model: Model) -> Json:
    return {
        **dict.fromkeys(("name", "model"), _tagged(name)),
        "modified_at": timestamp(model.file_written or STARTED),
        "size": model.size,
        "digest": sha256(model.name.encode(errors="replace")).hexdigest(),
        "details": _details(model) | ({"context_length": model.cap} if model.cap else {}),
        "capabilities": _capabilities(model),
    }


def _as_running(model: Model, target: Target, now: float) -> Json:
    backend = target.backend
    settings = target.backend.settings
    on_each = target.vram or backend.lifecycle.measurements.vram
    vram = target.facts.vram or on_each * max(len(target.cards), 1)
    idle = 0 if backend.in_flight else now - backend.last_used
    left = settings.idle_stop - idle if settings.idle_stop and not settings.pinned else _FOR_EVER
    return _entry(model.name, model) | {
        "size": vram or target.size,
        "size_vram": vram,
        "expires_at": timestamp(time.time() + left),
        "context_length": target.cap or 0,
    }


def _shown(model: Model) -> Json:
    family = _architecture(model)
    cap = model.cap
    capabilities = _capabilities(model)
    info = {"general.architecture": family, "general.basename": model.name}
    return {
        "capabilities": capabilities,
        "model_info": info | ({f"{family}.context_length": cap} if cap else {}),
        "details": _details(model),
        # Continue reads the window from the first, and fills in only if the second has a suffix.
        "parameters": f"num_ctx {cap}" if cap else "",
        "template": "{{ .Prompt }}" + "{{ .Suffix }}" * ("insert" in capabilities),
        "modelfile": "",
        "modified_at": timestamp(model.file_written or STARTED),
    }


class _ServerDetectors:
    """Callers that are going through the routes of several servers, to tell which this is.

    Hermes asks for LM Studio's list and then for Ollama's. If it takes this for an Ollama, it
    refuses a window under 64,000 tokens, even where its own config overrides that.
    """

    def __init__(self) -> None:
        self._recent = deque[tuple[object, float]](maxlen=_MOST_DETECTORS)

    def note(self, request: Request) -> None:
        self._recent.append((self._caller(request), time.monotonic() + _SECONDS_BETWEEN_TRIES))

    def has_just_tried_another(self, request: Request) -> bool:
        for caller, until in self._recent:
            if caller == self._caller(request) and time.monotonic() < until:
                self._recent.remove((caller, until))
                return True
        return False

    @staticmethod
    def _caller(request: Request) -> object:
        headers = map(request.headers.get, ("user-agent", "authorization"))
        return hash((request.client and request.client.host, *headers))


@dataclass(frozen=True)
class OllamaRoutes:
    fleet: Fleet
    gate: Gate
    clock: Clock
    _detectors: _ServerDetectors = field(default_factory=_ServerDetectors)

    def routes(self) -> list[Route]:
        changing = ("push", "create", "copy", "delete", "blobs/{digest}")
        return [
            Route("/", self._root),
            Route("/api/version", self._version),
            Route("/api/v1/models", self._lm_studios_list),
            Route("/api/tags", self._tags),
            Route("/api/ps", self._running),
            Route("/api/show", self._show, methods=["POST"]),
            Route("/api/pull", OllamaPull(self.fleet, self.gate).answer, methods=["POST"]),
            *(Route(f"/api/{p}", self._refuse, methods=["POST", "DELETE"]) for p in changing),
        ]

    async def _root(self, request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            # The address is relative, so that it works under any prefix.
            return RedirectResponse("ui")
        return PlainTextResponse("Ollama is running")

    def _visible(self, request: Request) -> dict[str, Model]:
        _, client = self.gate.identify(request.scope, request.headers)
        return visible_names(self.fleet.catalog, client)

    async def _version(self, request: Request) -> Response:
        self.gate.identify(request.scope, request.headers)
        return json_reply(request, {"version": _VERSION})

    async def _lm_studios_list(self, request: Request) -> Response:
        self._detectors.note(request)
        raise HTTPException(404)

    async def _tags(self, request: Request) -> Response:
        if self._detectors.has_just_tried_another(request):
            raise ApiError(404, "not_found", "this is not Ollama; /v1/models lists the models")
        names = self._visible(request)
        listed = (n for n in names if _tagged(n) == n or _tagged(n) not in names)
        return json_reply(request, {"models": [_entry(name, names[name]) for name in listed]})

    async def _running(self, request: Request) -> Response:
        models = dict.fromkeys(self._visible(request).values())
        loaded = ((m, next((t for t in m.targets if t.is_loaded), None)) for m in models)
        return json_reply(
            request, {"models": [_as_running(m, t, self.clock()) for m, t in loaded if t]}
        )

    async def _named(self, request: Request) -> Model:
        _, client = self.gate.identify(request.scope, request.headers)
        body = Fields(await small_body(request, self.fleet.config))
        name = body.optional("model", str) or body.optional("name", str)
        return allowed_model(self.fleet, name, client)

    async def _show(self, request: Request) -> Response:
        return json_reply(request, _shown(await self._named(request)))

    async def _refuse(self, request: Request) -> Response:
        self.gate.identify(request.scope, request.headers)
        message = "Turnout does not change models; do that in its folders, or on the server itself"
        raise ApiError(501, "not_supported", message)
