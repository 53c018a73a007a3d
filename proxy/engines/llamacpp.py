"""llama.cpp's llama-server."""

import contextlib
import re
from dataclasses import replace
from typing import ClassVar
from urllib.parse import quote
from zlib import crc32

from proxy.chat.media import sources_in
from proxy.chat.repairs.table import Quirk
from proxy.chat.thinking import Thinking
from proxy.config.capabilities import Capabilities, known, shown_by_template
from proxy.config.repair_names import Repair
from proxy.core.jsonio import Json, as_object, objects_in, positive_int
from proxy.engines import ignored_fields as fields
from proxy.engines.base import (
    Detour,
    Engine,
    ModelFacts,
    Partial,
    Reading,
    ServerFacts,
    is_listed_as_loaded,
    listed_capabilities,
    spell_as,
    text_from,
    with_template_arguments,
)
from proxy.upstream.peer import BadAnswer, Peer

_BUDGET_FIELDS = ("thinking_budget_tokens", "reasoning_budget_tokens")
_MEDIA_MARKER = re.compile(r"<__media_\w*_>")


async def _props(peer: Peer, path: str) -> Json:
    try:
        return await peer.get(path)
    except BadAnswer as error:
        if error.status != 404:  # A reverse proxy may pass on only /v1.
            raise
        return {}


def _props_of(model: str) -> str:
    return f"/props?model={quote(model, safe='')}&autoload=false"


async def _tokens(peer: Peer, model: str, text: object) -> object:
    request = {"model": model, "content": text, "add_special": True}
    return (await peer.post("/tokenize", request)).get("tokens")


def _facts(entry: Json, props: Json) -> ModelFacts:
    meta = as_object(entry.get("meta"))
    template = str(props.get("chat_template", ""))
    slot_window = positive_int(as_object(props.get("default_generation_settings")).get("n_ctx"))
    checksum = crc32(template.encode(errors="replace"))
    return ModelFacts(
        window=positive_int(meta.get("n_ctx")) or slot_window,
        loaded=is_listed_as_loaded(entry) and not props.get("is_sleeping"),
        fingerprint=f"{meta.get('n_vocab')}/{meta.get('n_params')}/{checksum}",
        # Only gpt-oss reads the level. Other templates take any effort as "start thinking".
        template_reads_effort="reasoning_effort" in template and "<|channel|>" in template,
        capabilities={**listed_capabilities(entry), **_capabilities(props, template)},
        size=positive_int(meta.get("size")) or 0,
    )


def _capabilities(props: Json, template: str) -> Capabilities:
    media = as_object(props.get("modalities"))
    tried = as_object(props.get("chat_template_caps"))
    return shown_by_template(template) | known(
        vision=media.get("vision"), audio=media.get("audio"), tools=tried.get("supports_tools")
    )


async def _behind_router(peer: Peer, entry: Json, before: ModelFacts | None) -> ModelFacts:
    """Each model is a server of its own, which can be asked only while it runs."""
    listed = _facts(entry, {})
    is_unchanged = (
        before and before.loaded and before.slots and listed.window in (None, before.window)
    )
    if listed.loaded and not is_unchanged:
        with contextlib.suppress(BadAnswer):  # It was unloaded meanwhile.
            props = await peer.get(_props_of(entry["id"]))
            return replace(_facts(entry, props), slots=positive_int(props.get("total_slots")))
    return replace(before, loaded=listed.loaded) if before else listed


def as_completion(payload: Json) -> Json:
    """A reply or a chunk of its own routes, in the shape of /v1/completions."""
    if "choices" in payload:
        return payload
    timings = as_object(payload.get("timings"))
    is_last = payload.get("stop") is not False
    reason = "length" if payload.get("stop_type") == "limit" else "stop"
    choice = {"index": payload.get("index", 0), "text": payload.get("content")}
    completion: Json = {"object": "text_completion", "model": payload.get("model")}
    completion["choices"] = [choice | {"finish_reason": reason if is_last else None}]
    if is_last:
        cached, read = (positive_int(timings.get(name)) or 0 for name in ("cache_n", "prompt_n"))
        completion["timings"] = timings
        prompt = positive_int(payload.get("tokens_evaluated")) or cached + read
        output = positive_int(payload.get("tokens_predicted") or timings.get("predicted_n")) or 0
        completion["usage"] = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
    return completion


class LlamaCpp(Engine):
    """llama-server, with one model or as a router of several."""

    name = "llamacpp"
    history_field = "reasoning_content"
    limit_field = "max_tokens"
    default_completion_limit = None
    refuses_long_output = False
    needs_well_formed_text = True
    takes_any_request_id = True
    counts_tokens = True
    renders_prompts = True
    reads_ahead = True
    reads_in_steps = True
    reports_progress = True
    takes_images_in_results = True
    has_budget = True
    constrains_output = True
    quirks = (Quirk(Repair.NAMED_TOOL_CHOICE),)
    ignored_fields = frozenset(("echo", "best_of", "suffix")).union(
        fields.HOSTED, fields.OLD_TOOLS, fields.SPEECH, fields.VLLM_GRAMMARS, fields.SGLANG_GRAMMARS
    )
    continues_answers = True
    continues_thinking = True
    repeats_prefill = True
    usage_per_choice = True
    load_metrics: ClassVar = ("llamacpp:requests_processing", "llamacpp:requests_deferred")
    metrics_keep_it_awake = True
    saves_slots = True

    async def inspect(self, peer: Peer, listing: list[Json], previous: ServerFacts) -> ServerFacts:
        props = await _props(peer, "/props")
        if props.get("role") != "router" and not any("status" in entry for entry in listing):
            models = {entry["id"]: _facts(entry, props) for entry in listing}
            return ServerFacts(models, positive_int(props.get("total_slots")))
        before = previous.models
        return ServerFacts(
            {e["id"]: await _behind_router(peer, e, before.get(e["id"])) for e in listing},
            has_slots_by_model=True,
        )

    async def count(self, peer: Peer, body: Json) -> int:
        text = await self.render(peer, body) if "messages" in body else body["prompt"]
        tokens = await _tokens(peer, body["model"], text)
        if not isinstance(tokens, list) or not isinstance(text, str):
            raise BadAnswer("/tokenize", 200, b"")
        return len(tokens)

    async def render(self, peer: Peer, body: Json) -> str:
        answer = await peer.post("/apply-template", body)
        return text_from("/apply-template", answer.get("prompt"))

    def apply_thinking(self, body: Json, thinking: Thinking, facts: ModelFacts) -> None:
        if thinking.off:
            with_template_arguments(body, enable_thinking=False, thinking=False)
            for name in _BUDGET_FIELDS:
                body.pop(name, None)
            return
        if thinking.budget:
            body["thinking_budget_tokens"] = thinking.budget
            body.setdefault("reasoning_budget_message", thinking.closing)
            if "reasoning_budget_tokens" in body:  # Later builds read this field first.
                body["reasoning_budget_tokens"] = thinking.budget
        if thinking.effort and facts.template_reads_effort:
            # That template writes any word into the prompt, and its model knows only three.
            level = "high" if thinking.level in ("xhigh", "max") else thinking.level
            with_template_arguments(body, reasoning_effort=level)

    def respell(self, body: Json, window: int | None) -> None:
        spell_as(body, "repeat_penalty", "repetition_penalty")
        if body.get("repeat_last_n") == -1 and window:  # Later builds refuse that spelling.
            body["repeat_last_n"] = window
        wanted = as_object(body.get("response_format"))
        if wanted.get("type") not in ("json_object", "json_schema"):
            return
        schema = wanted.get("schema") or as_object(wanted.get("json_schema")).get("schema")
        if body.get("grammar") or body.get("json_schema"):
            return
        if "messages" not in body:
            body["json_schema"] = schema or {"type": "object"}
        elif not schema and not body.get("tools"):  # It enforces nothing without a schema.
            body["response_format"] = {"type": "json_object", "schema": {"type": "object"}}

    def detour(self, body: Json, facts: ModelFacts, *, is_from_ollama: bool) -> Detour | None:
        """Its /v1/completions ignores a suffix."""
        if not body.get("suffix") or "messages" in body:
            return None
        rest = {name: each for name, each in body.items() if name not in ("prompt", "suffix")}
        around = {"input_prefix": body.get("prompt"), "input_suffix": body["suffix"]}
        return Detour("/infill", rest | around, as_completion)

    async def cut_inputs(self, peer: Peer, body: Json, room: int) -> Json:
        async def cut(text: object) -> object:
            if not isinstance(text, str) or len(text.encode(errors="replace")) + 2 < room:
                return text
            tokens = await _tokens(peer, body["model"], text)
            if not isinstance(tokens, list) or len(tokens) < room:
                return text
            return [*tokens[: room - 2], tokens[-1]]  # The last one closes the input.

        inputs = body["input"] if isinstance(body["input"], list) else [body["input"]]
        return body | {"input": [await cut(each) for each in inputs]}

    def continuation(self, body: Json, partial: Partial) -> Json:
        message = {"role": "assistant", "content": partial.answer}
        message["reasoning_content"] = partial.reasoning
        if not partial.still_thinking:
            # It counts the closed thought against the budget, and would close that once more.
            body = {name: each for name, each in body.items() if name not in _BUDGET_FIELDS}
        return {
            **body,
            "messages": [*body["messages"], message],
            "continue_final_message": True if partial.still_thinking else "content",
            "add_generation_prompt": False,
        }

    async def has_loaded(self, peer: Peer, model: str, facts: ServerFacts) -> bool:
        """A router refuses this for a model that is not loaded."""
        props = await _props(peer, _props_of(model) if facts.has_slots_by_model else "/props")
        return not props.get("is_sleeping")

    async def read_text(self, peer: Peer, body: Json, text: str) -> Reading:
        request: Json = {name: body[name] for name in ("model", "id_slot", "lora") if name in body}
        request["prompt"] = text
        if sources := sources_in(body["messages"])[: len(_MEDIA_MARKER.findall(text))]:
            media = [each.rpartition(",")[2] for each in sources]
            request["prompt"] = {"prompt_string": text, "multimodal_data": media}
        answer = await peer.post("/completion", request | {"n_predict": 0})
        return Reading.of_reply(as_completion(answer))

    async def describe_slots(self, peer: Peer) -> tuple[str, str]:
        props = await peer.get("/props")
        listing = await peer.get("/v1/models")
        shapes = [entry.get("meta") for entry in objects_in(listing.get("data"))]
        told = [props.get(key) for key in ("model_path", "build_info", "total_slots")]
        window = as_object(props.get("default_generation_settings")).get("n_ctx")
        return repr((shapes, told, window)), str(props.get("model_path"))

    async def save_slot(self, peer: Peer, slot: int, filename: str) -> int:
        answer = await peer.post(f"/slots/{slot}?action=save", {"filename": filename})
        return positive_int(answer.get("n_saved")) or 0

    async def restore_slot(self, peer: Peer, slot: int, filename: str) -> int:
        answer = await peer.post(f"/slots/{slot}?action=restore", {"filename": filename})
        return positive_int(answer.get("n_restored")) or 0

    async def erase_slot(self, peer: Peer, slot: int) -> None:
        await peer.tell(f"/slots/{slot}?action=erase")

    async def park_slots(self, peer: Peer) -> None:
        """It does that when it is given an unrelated prompt."""
        await peer.post("/completion", {"prompt": ".", "n_predict": 0})
