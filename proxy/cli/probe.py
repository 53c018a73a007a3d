"""turnout check --probe: a question for each model, through a private copy of the proxy."""

import asyncio
import time

import click
import httpx

from proxy.app import Turnout
from proxy.chat.events import Usage
from proxy.chat.repairs.table import TABLE
from proxy.cli.awkward_requests import AWKWARD
from proxy.cli.common import Refusal
from proxy.cli.findings import Findings, Sample, describe
from proxy.cli.remote import RunningProxy, route
from proxy.config.loading import Startup
from proxy.config.schema import BackendSettings, Config, ModelBackend, ModelSettings
from proxy.core import jsonio, log
from proxy.core.jsonio import Json, as_object, objects_in
from proxy.core.log import printable
from proxy.fleet.catalog import Model, Target
from proxy.upstream.sse import FrameParser
from proxy.web.server import bind

_QUESTION = "Name three rivers in Europe, with one short sentence on each."
_OUTPUT_LIMIT = 1024
_NAME = "turnout-probe"


class _NoAnswer(Exception):
    pass


def _raise_error(payload: Json) -> None:
    if error := as_object(payload.get("error")):
        raise _NoAnswer(str(error.get("message")))


async def _ask(http: httpx.AsyncClient, reasoning: str, limit: int = _OUTPUT_LIMIT) -> Sample:
    body = {
        "model": _NAME,
        "messages": [{"role": "user", "content": _QUESTION}],
        "max_tokens": limit,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    sample, parser, began = Sample(), FrameParser(), time.monotonic()
    headers = {"x-turnout-reasoning": reasoning}
    async with http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as response:
        if response.is_error:
            _raise_error(jsonio.loads(await response.aread()))
        async for data in response.aiter_bytes():
            for frame in parser.feed(data):
                chunk = jsonio.object_or_none(frame.data) or {}
                _raise_error(chunk)
                sample.tokens = (
                    Usage.read(as_object(chunk.get("usage"))).completion or sample.tokens
                )
                for choice in objects_in(chunk.get("choices")):
                    sample.add(choice, time.monotonic() - began)
    return sample


async def _other_use(http: httpx.AsyncClient, target: Target) -> str | None:
    """A llama-server that reranks also answers with embeddings, which mean nothing."""
    use, path, fields = "embeddings", "/v1/embeddings", Json(input="river")
    if {"--rerank", "--reranking"}.intersection(target.backend.settings.command or ()):
        use, path, fields = "reranking", "/v1/rerank", Json(query="river", documents=["Rhine"])
    return use if (await http.post(path, json={"model": _NAME, **fields})).is_success else None


async def _needs(http: httpx.AsyncClient) -> tuple[list[str], dict[str, str]]:
    """The repairs that the awkward requests took, and the error of each that failed even so."""
    repairs, refusals = [], {}
    for name, fields in AWKWARD.items():
        body = {"model": _NAME, "max_tokens": 1, **fields}
        response = await http.post("/v1/chat/completions", json=body)
        try:
            _raise_error(jsonio.loads(response.content))
            repairs += response.headers.get_list("x-turnout-repaired", split_commas=True)
        except _NoAnswer as error:
            refusals[name] = str(error)
    return [each for each in TABLE if each in repairs], refusals


async def _try(
    turnout: Turnout, http: httpx.AsyncClient, config: Config, model: Model, target: Target
) -> bool:
    """The target is given a model of its own, so that routing cannot pick another."""
    name = target.backend.name
    entry = ModelBackend.model_construct(
        backend=name,
        model=target.upstream_name if target.backend.facts.models else target.entry.model,
        context=target.entry.context,
        vram=target.vram,
    )
    alone = ModelSettings(backends=(entry,), defaults=model.settings.defaults)
    await turnout.discovery.put_in_force(config.model_copy(update={"models": {_NAME: alone}}))
    await turnout.fleet.wait_for_first_probes(5)
    try:
        await _ask(http, "raw", limit=1)  # so that loading the model is not timed
        thinking = await _ask(http, "raw")
    except _NoAnswer as error:
        if other := await _other_use(http, target):
            click.echo(f"  It serves {other}, not chat.")
            return True
        click.echo(printable(f"  It gave no answer: {error}".replace(_NAME, model.name)))
        return False
    try:
        switched_off: Sample | str = await _ask(http, "raw, off")
    except _NoAnswer as error:
        switched_off = str(error)
    window = turnout.fleet.catalog.models[_NAME].cap
    findings = Findings(
        model, turnout.fleet.backends[name], thinking, switched_off, window, *await _needs(http)
    )
    click.echo("\n".join(map(printable, describe(findings))))
    return True


def _borrowed(running: RunningProxy, settings: BackendSettings) -> BackendSettings:
    """The running proxy's own server, since a second copy would fight it for the card."""

    def theirs() -> Json | None:
        backends = running.call("GET", "/admin/status")["backends"]
        return next((b for b in backends if b.get("server") == settings.server_digest), None)

    if not (settings.command or settings.sleep) or (backend := theirs()) is None:
        return settings
    running.wait_for(route("models", backend["name"], "load"), backend=backend["name"])
    url = (theirs() or {}).get("url") if settings.command else settings.url
    kept = settings.model_dump(include={"engine", "api_key", "context", "slots"})
    return BackendSettings(url=url or settings.url, timeouts=settings.timeouts, **kept)


async def try_models(config: Config, running: RunningProxy | None) -> bool:
    """Prints what it finds. False if some model gave no answer."""
    log.configure("error", "text")
    backends = {n: s.model_copy(update={"preload": False}) for n, s in config.backends.items()}
    for name, settings in config.backends.items():
        if settings.sleep and not settings.command:  # only the running proxy may wake it
            is_tried = settings.enabled and running is not None
            backends[name] = settings.model_copy(update={"enabled": is_tried, "sleep": False})
            if running is None:
                click.echo(printable(f"Backend {name} is not tried, because it may be asleep."))
    own = {"backends": backends, "folders": (), "clients": {}, "tls": None, "cluster": None}
    private = config.model_copy(update=own)
    turnout = Turnout(Startup(private), bind("127.0.0.1", 0))
    results = []
    async with (
        turnout.running(),
        httpx.AsyncClient(base_url=turnout.server.url, trust_env=False, timeout=None) as http,
    ):
        await turnout.fleet.wait_for_first_probes(5)
        models = turnout.fleet.catalog.models.values()
        targets = [(model, t) for model in models for t in model.targets if t.backend.enabled]
        if not targets:
            click.echo("\nNo enabled backend lists a model.")
        for model, target in targets:
            name, lent = target.backend.name, {}
            click.secho("\n" + printable(f"{model.name} on {name}"), bold=True)
            try:
                if running:
                    lent[name] = await asyncio.to_thread(_borrowed, running, config.backends[name])
            except Refusal as error:
                click.echo(printable(f"  It gave no answer: {error.message}"))
                results.append(False)
                continue
            changes = {"backends": backends | lent, "model_defaults": Config().model_defaults}
            results.append(
                await _try(turnout, http, private.model_copy(update=changes), model, target)
            )
    return bool(results) and all(results)
