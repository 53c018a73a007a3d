"""What a model's sample replies show, in words, and the config lines that follow from it."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from proxy.chat.history import REASONING_FIELDS
from proxy.chat.splitter import Splitter
from proxy.config.marker_families import FAMILIES
from proxy.core.jsonio import Json, as_object
from proxy.fleet.backend import Backend
from proxy.fleet.catalog import Model

_HERMES_WINDOW = 64_000
_UNDECIDED = "none seen, but the reply was cut. If it reads as thinking, set `opened: true`"
_NEED_NAMING = ("harmony", "granite")


@dataclass
class Sample:
    """One streamed reply, as the backend wrote it."""

    field: str | None = None  # in which reasoning came
    content: str = ""
    finish: str | None = None
    tokens: int = 0
    deltas: int = 0
    first_token: float = 0.0
    last_token: float = 0.0

    def add(self, choice: Json, seconds: float) -> None:
        delta = as_object(choice.get("delta"))
        field = next((name for name in REASONING_FIELDS if delta.get(name)), None)
        self.field = self.field or field
        self.content += str(delta.get("content") or "")
        self.finish = choice.get("finish_reason") or self.finish
        if field or delta.get("content"):
            self.deltas += 1
            self.first_token, self.last_token = self.first_token or seconds, seconds


@dataclass(frozen=True)
class _Style:
    place: str | None  # of the reasoning, in words
    answer: str
    setting: tuple[str, object] | None = None


def _style(sample: Sample) -> _Style:
    text = sample.content.strip()
    if sample.field:
        return _Style(f"in the field `{sample.field}`", text)
    for name in ("auto", *_NEED_NAMING):
        for family in FAMILIES[name]:
            opened = not text.startswith(family.opens)
            if opened and (family.prose or family.closes[0] not in text):
                continue
            splitter = Splitter((family,), opened=opened)
            pieces = splitter.feed(text) + splitter.end()
            answer = "".join(piece.text for piece in pieces if not piece.is_reasoning)
            if not any(piece.is_reasoning and piece.text.strip() for piece in pieces):
                return _Style(None, answer)
            if opened:
                place = f"in `content`, ended by {family.closes[0]}: the template opens the block"
                return _Style(place, answer, ("opened", True))
            place = f"in `content`, between {family.opens[0]} and {family.closes[0]}"
            return _Style(place, answer, None if name == "auto" else ("markers", name))
    return _Style(None, text)


@dataclass(frozen=True)
class Findings:
    model: Model
    backend: Backend
    thinking: Sample
    switched_off: Sample | str  # or the error that it gave
    window: int | None
    repairs: list[str]
    refusals: dict[str, str]  # by what the request held


def _answer(sample: Sample, style: _Style) -> str:
    if style.answer:
        return "in `content`"
    if sample.finish == "length":
        return "none: it was still thinking at the output limit. Turnout then asks for the answer"
    if style.place:
        return "none: it stopped inside its thinking. Turnout then asks for the answer"
    return "none: the reply was empty. Check the server's chat template"


def _switch(findings: Findings, style: _Style) -> str:
    if isinstance(findings.switched_off, str):
        return f"refused: {findings.switched_off}"
    if _style(findings.switched_off).place:
        return "does not work: it thinks all the same"
    return "works" if style.place else "not needed"


def _window(findings: Findings) -> str:
    if findings.window is None:
        return "not reported, so prompts are not capped"
    limit = findings.model.settings.context.limit
    cap = min(findings.window, limit or findings.window)
    text = f"{findings.window:,} tokens a request"
    text += f", capped at {cap:,} by the config" if cap < findings.window else ""
    return text + (f"; Hermes needs {_HERMES_WINDOW:,}" if cap < _HERMES_WINDOW else "")


def _speed(sample: Sample) -> str:
    seconds, tokens = sample.last_token - sample.first_token, sample.tokens or sample.deltas
    if seconds <= 0 or tokens < 2:
        return "the reply was too short to time"
    return (
        f"{(tokens - 1) / seconds:.0f} tokens a second over {tokens} tokens, "
        f"the first after {sample.first_token:.2f} s"
    )


def _repairs(findings: Findings) -> str:
    needed = ", ".join(findings.repairs) or "none needed"
    barred = [each for each in findings.repairs if each not in findings.model.settings.repair]
    return (
        f"{needed}; but `repair` in the config rules out {', '.join(barred)}" if barred else needed
    )


def _key(name: str) -> str:
    return name if re.fullmatch(r"\w[\w./-]*", name) else json.dumps(name, ensure_ascii=False)


def _config_lines(findings: Findings, style: _Style) -> Iterator[str]:
    backend, model = findings.backend, findings.model
    on_backend = []
    if findings.window is None:
        on_backend.append("context: 32K  # change this to the window that it was started with")
    if not backend.reports_slots:
        on_backend.append("slots: 1  # change this to the requests that it takes at a time")
    if on_backend:
        yield from ("backends:", f"  {_key(backend.name)}:", *(f"    {s}" for s in on_backend))
    if style.setting and style.setting[0] not in model.settings.reasoning.model_fields_set:
        key, value = style.setting
        yield from ("models:", f"  {_key(model.name)}:")
        yield f"    reasoning: {{{key}: {str(value).lower()}}}"


def describe(findings: Findings) -> Iterator[str]:
    style = _style(findings.thinking)
    rows = {
        "Engine": findings.backend.engine.name,
        "Reasoning": style.place
        or (_UNDECIDED if findings.thinking.finish == "length" else "none seen"),
        "Answer": _answer(findings.thinking, style),
        "Thinking off": _switch(findings, style),
        "Window": _window(findings),
        "Speed": _speed(findings.thinking),
        "Repairs": _repairs(findings),
    }
    yield from (f"  {name:<14}{value}" for name, value in rows.items())
    yield from (f"  {'Refuses':<14}{what}: {why}" for what, why in findings.refusals.items())
    lines = list(_config_lines(findings, style))
    yield "  Add to the config:" if lines else "  Nothing to add to the config."
    yield from (f"    {line}" for line in lines)
