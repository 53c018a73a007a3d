"""Ollama."""

import asyncio
import contextlib
import math
import re
import time
from collections.abc import Awaitable
from dataclasses import replace

from proxy.chat.repairs.table import Quirk
from proxy.chat.thinking import Thinking
from proxy.config.capabilities import Capability, known
from proxy.config.repair_names import Repair
from proxy.core.jsonio import Json, as_object, objects_in, positive_int
from proxy.engines import ignored_fields as fields
from proxy.engines import ollama_native
from proxy.engines.base import Detour, Engine, ModelFacts, ServerFacts, spell_as, text_from
from proxy.upstream.peer import PEER_ERRORS, BadAnswer, Peer

_TIME_FOR_DESCRIBING = 0.5
_TIMEOUT_PER_MODEL = 2.0
_SAMPLING = re.compile(r"^(temperature|top_p) +(\d+(?:\.\d+)?)$", re.MULTILINE)
_CAPABILITIES = {
    **{name: Capability(name) for name in ("completion", "tools", "vision", "thinking")},
    "audio": Capability.AUDIO,
    "insert": Capability.INFILL,
}


class Ollama(Engine):
    """Ollama, which loads models by itself and tells some things only on its own routes."""

    name = "ollama"
    history_field = "reasoning"
    limit_field = "max_tokens"
    default_completion_limit = None
    refuses_long_output = False
    quirks = (Quirk(Repair.NAMED_TOOL_CHOICE),)
    lacks = (Capability.LLAMACPP_ROUTES,)
    ignored_fields = frozenset(("n", "logit_bias", "echo", "best_of")).union(
        fields.HOSTED,
        fields.OLD_TOOLS,
        fields.SPEECH,
        fields.LLAMACPP_GRAMMARS,
        fields.VLLM_GRAMMARS,
        fields.SGLANG_GRAMMARS,
    )
    cuts_long_prompts = True
    renders_prompts = True
    reads_ahead = True
    constrains_output = True
    window_needs_loading = True
    takes_any_request_id = True

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        running = await self._running(peer)
        models = {}
        for entry in listing:
            name = entry["id"]
            version = str(entry.get("created"))
            before = previous.models.get(name)
            if before is None or before.fingerprint != version:
                before = ModelFacts(fingerprint=version)
            models[name] = self._as_running(before, name, running)
        # A few at each probe, and each only once, since this reads the model's file.
        until = time.monotonic() + _TIME_FOR_DESCRIBING
        for name, facts in models.items():
            if not (facts.described or facts.was_asked) and time.monotonic() < until:
                models[name] = replace(facts, was_asked=True)
                with contextlib.suppress(TimeoutError, *PEER_ERRORS):
                    async with asyncio.timeout(_TIMEOUT_PER_MODEL):
                        models[name] = await _described(peer, name, facts)
        return ServerFacts(models)

    def listed_name(self, model: str, facts: ServerFacts) -> str | None:
        return next((name for name in (model, f"{model}:latest") if name in facts.models), None)

    async def prepare(self, peer: Peer, model: str, facts: ModelFacts) -> ModelFacts:
        if not facts.described:
            facts = await _described(peer, model, facts)
        if not facts.loaded:  # Only a loaded model tells its real window.
            await _if_passed_on(peer.post("/api/generate", {"model": model, "stream": False}))
            facts = self._as_running(facts, model, await self._running(peer))
        return facts

    async def has_loaded(self, peer: Peer, model: str, facts: ServerFacts) -> bool:
        return self.listed_name(model, facts) in (await self._running(peer) or ())

    async def rehearse(self, peer: Peer, body: Json) -> int | None:
        """Only its own API can be told not to cut. The real request then finds a warm cache."""
        path, request = _trial_of(body)
        answer = await _if_passed_on(peer.post(path, request))
        if answer is not None and not positive_int(answer.get("prompt_eval_count")):
            raise BadAnswer(path, 200, b"")
        return answer["prompt_eval_count"] if answer else None

    async def render(self, peer: Peer, body: Json) -> str:
        """This loads the model. A version that does not know the field writes one token."""
        path, request = _trial_of(body)
        answer = await peer.post(path, request | {"_debug_render_only": True})
        return text_from(path, as_object(answer.get("_debug_info")).get("rendered_template"))

    def respell(self, body: Json, window: int | None) -> None:
        spell_as(body, "repeat_penalty", "repetition_penalty")
        if body.get("tool_choice") == "none":  # It never reads that field.
            body.pop("tools", None)

    def detour(self, body: Json, facts: ModelFacts, *, is_from_ollama: bool) -> Detour | None:
        is_raw = is_from_ollama and "prompt" in body and not body.get("suffix")
        is_lost = any(body.get(name) is not None for name in ollama_native.LOST_IN_V1)
        is_translatable = is_from_ollama or ollama_native.can_carry(body)
        # Where it has not described its model, a gateway may pass on only /v1.
        if facts.capabilities and is_translatable and (is_raw or is_lost):
            return ollama_native.detour_for(body)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return Detour(path, facts.sampling | body) if facts.sampling and is_from_ollama else None

    async def keep_alive(self, peer: Peer, model: str, seconds: float, *, embeds: bool) -> None:
        """Only its own routes read that. The time then holds for requests to /v1 too."""
        request = {"model": model, "keep_alive": -1 if seconds == math.inf else seconds}
        await peer.post("/api/embed" if embeds else "/api/generate", request | {"stream": False})

    def apply_thinking(self, body: Json, thinking: Thinking, facts: ModelFacts) -> None:
        if not thinking.off and not thinking.effort:
            return
        body.pop("reasoning", None)
        if thinking.off:
            body["reasoning_effort"] = "none"
        elif facts.can_think is False:  # It refuses any level for such a model.
            body.pop("reasoning_effort", None)
        else:
            body["reasoning_effort"] = thinking.level

    @staticmethod
    async def _running(peer: Peer) -> dict[str, Json] | None:
        answer = await _if_passed_on(peer.get("/api/ps"))
        entries = objects_in(as_object(answer).get("models"))
        return None if answer is None else {str(entry.get("name")): entry for entry in entries}

    @staticmethod
    def _as_running(facts: ModelFacts, model: str, running: dict[str, Json] | None) -> ModelFacts:
        entry = (running or {}).get(model, {})
        window = positive_int(entry.get("context_length")) or facts.window
        vram = positive_int(entry.get("size_vram")) or 0
        return replace(facts, window=window, vram=vram, loaded=running is None or model in running)


def _trial_of(body: Json) -> tuple[str, Json]:
    """The same prompt on Ollama's own route, uncut and for one token."""
    # It leaves out `shift`, which is a launch setting in later versions and would reload the model.
    request = {"model": body["model"], "stream": False, "truncate": False}
    request["options"] = {"num_predict": 1}
    if effort := body.get("reasoning_effort"):  # Some templates write the level into the prompt.
        request["think"] = False if effort == "none" else effort
    if "messages" not in body:
        return "/api/generate", request | {k: body[k] for k in ("prompt", "suffix") if k in body}
    return "/api/chat", request | {
        "messages": ollama_native.messages_of(body),
        "tools": body.get("tools"),
    }


async def _described(peer: Peer, model: str, facts: ModelFacts) -> ModelFacts:
    shown = await _if_passed_on(peer.post("/api/show", {"model": model}))
    names = as_object(shown).get("capabilities")
    told = dict[Capability, bool]()
    if isinstance(names, list) and names:
        told = {each: name in names for name, each in _CAPABILITIES.items()}
        told |= known(embedding="embedding" in names or None)  # Some versions embed with any model.
    can_think = None if shown is None else told.get(Capability.THINKING, False)
    parameters = str(as_object(shown).get("parameters"))
    details = as_object(shown).get("details")
    sampling = {name: float(value) for name, value in _SAMPLING.findall(parameters)}
    facts = replace(facts, details=as_object(details), sampling=sampling)
    return replace(facts, can_think=can_think, capabilities=told, described=True)


async def _if_passed_on(call: Awaitable[Json]) -> Json | None:
    """A gateway may pass on only /v1. Chats work without any of Ollama's own routes."""
    try:
        return await call
    except BadAnswer as error:
        if error.status in (401, 403, 404, 405, 501):
            return None
        raise
