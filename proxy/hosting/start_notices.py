"""What the log says while a server starts."""

import re
import shlex
from collections.abc import Sequence

from proxy.config.values import format_size

_SECRET = re.compile(
    r"""(?i)((?:^|[\s'"])[\w-]*(?:key|token|secret|password|hft)(?:=|\s+))(?:'[^']*'|[^\s']+)"""
)


def what_starts(cards: Sequence[str], window: int | None, memory: int | None) -> str:
    """It follows the backend's name. `memory` is what it takes on each card."""
    where = f" on {', '.join(cards)}" if cards else ""
    facts = [f"a window of {window:,} tokens"] if window else []
    if memory:
        place = " of main memory" if not cards else " on each" if len(cards) > 1 else ""
        facts.append(f"about {format_size(memory)}{place}")
    return where + f", with {' and '.join(facts)}" * bool(facts)


def shown_command(words: Sequence[str]) -> str:
    return _SECRET.sub(r"\1[key]", shlex.join(words))


def how_far(seconds: float, usual: float | None, last_line: str) -> str:
    last_time = f", and took {usual:.0f} s last time" if usual else ""
    return f"has been loading for {seconds:.0f} s{last_time}" + f": {last_line}" * bool(last_line)
