"""A card as lines of text, and as JSON."""

from collections.abc import Iterator
from dataclasses import fields

from proxy.core.jsonio import Json
from proxy.report_card.findings import Check, Finding, ReportCard, Verdict

_HERMES_WINDOW = 64_000
_LABEL = 18
_VERDICT = 10  # These two are the widths of their columns.

TITLES = {
    Check.ANSWERS: "Answers",
    Check.THINKS: "Thinks",
    Check.STOPS_THINKING: "Stops thinking",
    Check.SEES_TOOLS: "Sees tools",
    Check.CALLS_TOOLS: "Calls a tool",
    Check.USES_RESULTS: "Uses the result",
    Check.KEEPS_TO_SCHEMA: "Keeps to a schema",
    Check.REUSES_CACHE: "Reuses its cache",
    Check.READS_HISTORIES: "Reads histories",
}
_VERDICTS = {
    Verdict.OK: "yes",
    Verdict.REPAIRED: "repaired",
    Verdict.FAILS: "NO",
    Verdict.UNKNOWN: "unknown",
    Verdict.NOT_APPLICABLE: "-",
}


def _row(label: str, text: str) -> str:
    return f"  {label:<{_LABEL}} {text}"


def progress_of(card: ReportCard, check: Check) -> str:
    return f"Checking whether it {TITLES[check].lower()} ({len(card.checks) + 1} of {len(Check)})"


def lines_of(check: Check, finding: Finding) -> Iterator[str]:
    yield _row(TITLES[check], f"{_VERDICTS[finding.verdict]:<{_VERDICT}}{finding.found}")
    for who, text in (("Turnout", finding.turnout), ("You", finding.advice)):
        if text:
            yield _row("", f"{'':<{_VERDICT}}{who}: {text}")


def _window(card: ReportCard) -> str:
    if card.window is None:
        return "It is not reported, so prompts are not capped. Set `context` on the backend."
    cap = card.cap or card.window
    text = f"{max(card.window, cap):,} tokens a request"
    text += f", capped at {cap:,} by the config" if cap < card.window else ""
    return text + (f"; the Hermes agent needs {_HERMES_WINDOW:,}" if cap < _HERMES_WINDOW else "")


def why_untried(card: ReportCard) -> str | None:
    if card.error:
        return f"It gave no answer: {card.error}"
    return None if card.is_for_chat else "It serves embeddings or rankings, not chat."


def closing_lines(card: ReportCard) -> Iterator[str]:
    if why := why_untried(card):
        yield f"  {why}"
        return
    yield _row("Engine", str(card.engine))
    yield _row("Window", _window(card))
    if not card.reports_slots:
        yield _row("Slots", "They are not reported. Set `slots` on the backend to queue fairly.")
    if card.tokens_per_second:
        yield _row("Speed", f"{card.tokens_per_second:.0f} tokens a second")


def as_json(card: ReportCard) -> Json:
    checks = {check.value: finding._asdict() for check, finding in card.checks.items()}
    return {each.name: getattr(card, each.name) for each in fields(card)} | {"checks": checks}
