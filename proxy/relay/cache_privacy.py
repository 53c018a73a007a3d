"""Keeping one client from learning another's prompt by what an engine says it had cached."""

from hashlib import sha256

from proxy.context.prompt import MESSAGE_ALLOWANCE, Prompt
from proxy.core.jsonio import Json, as_object, positive_int
from proxy.core.recent import Recent
from proxy.fleet.catalog import Target

_REMEMBERED_PROMPTS = 20_000
_CACHED = ("cached_tokens", "cache_read_input_tokens", "prompt_cache_hit_tokens")


def salt_for(scope: str, asked: object) -> str:
    """A client's own salt divides its cache further, and can never name another's."""
    return sha256(ascii((scope, asked)).encode()).hexdigest()[:32]


class OwnPrompts:
    """Remembers each client's prompts, so that it is told no more than it could know."""

    def __init__(self) -> None:
        self._tokens: Recent[int, int] = Recent(_REMEMBERED_PROMPTS)

    def note(self, scope: str, prompt: Prompt, target: Target, tokens: int) -> None:
        first, last = (hash((scope, target.vocabulary, prompt.prefix_hashes[n])) for n in (0, -1))
        self._tokens.put(last, tokens)
        # Its other conversations may begin with the same system prompt, which has at least these.
        if first != last and (least := tokens - prompt.upper_bound(1)) > 0:
            self._tokens.put(first, max(least, self._tokens.get(first) or 0))

    def tokens_of(self, scope: str, prompt: Prompt, target: Target) -> int:
        """It is never too high, since a token more would give another's prompt away."""
        hashes = prompt.prefix_hashes
        for length in range(len(hashes), 0, -1):
            if tokens := self._tokens.get(hash((scope, target.vocabulary, hashes[length - 1]))):
                if length == len(hashes):
                    return tokens
                return max(tokens - prompt.forgettable(length) - MESSAGE_ALLOWANCE, 0)
        return 0


def hide_cache_beyond(own: int, payload: Json) -> None:
    """Caps the cached tokens in a reply or a chunk, and each figure that would betray them."""
    usage = as_object(payload.get("usage"))
    details = (as_object(usage.get(f"{name}_tokens_details")) for name in ("prompt", "input"))
    for holder in (usage, *details):
        for name in holder.keys() & _CACHED:
            holder[name] = min(positive_int(holder[name]) or 0, own)
    usage.pop("prompt_cache_miss_tokens", None)
    if "prompt_n" in (timings := as_object(payload.get("timings"))):
        total = positive_int(usage.get("prompt_tokens") or payload.get("tokens_evaluated"))
        payload["timings"] = _timings_with(own, timings, total)
    if progress := as_object(payload.get("prompt_progress")):
        progress["cache"] = cached = min(positive_int(progress.get("cache")) or 0, own)
        if progress.get("processed") != progress.get("total"):
            progress["processed"] = cached
            payload.pop("timings", None)  # They count what has been read so far.
    if verbose := as_object(payload.get("__verbose")):
        hide_cache_beyond(own, verbose)


def _timings_with(own: int, timings: Json, total: int | None) -> Json:
    cached, read = (positive_int(timings.get(name)) or 0 for name in ("cache_n", "prompt_n"))
    if "cache_n" not in timings:  # Older builds tell it only by how little they read.
        if total is None:
            return {name: each for name, each in timings.items() if not name.startswith("prompt_")}
        cached = max(total - read, 0)
    told = min(cached, own)
    read += cached - told
    shown = timings | {"cache_n": told, "prompt_n": read}
    taken = timings.get("prompt_ms")
    has_rates = isinstance(taken, int | float) and taken > 0 and read
    rates = {
        "prompt_per_token_ms": taken / read if taken and has_rates else 0.0,
        "prompt_per_second": 1000 * read / taken if taken and has_rates else 0.0,
    }
    return shown | {name: rate for name, rate in rates.items() if name in timings}
