"""Finding out why an engine read again what it had been sent before."""

from array import array
from typing import NamedTuple

from proxy.chat.history import texts_of
from proxy.chat.repairs.messages import is_text, parts_of
from proxy.chat.request import Request
from proxy.core import jsonio
from proxy.core.jsonio import Json, as_object, objects_in
from proxy.core.recent import Recent
from proxy.fleet.backend import Backend
from proxy.relay.record import Attempt
from proxy.relay.reread import Change, Reread, RereadCause

_REMEMBERED_PROMPTS = 512
_FEWEST_TOKENS = 100
_LARGEST_PROMPT, _MOST_MESSAGES, _MOST_LINES = 2 << 20, 2000, 3000
_SECONDS_APART = 0.05  # A Turnout that ends more chats than this allows looks at a sample of them.
_AT_ONCE = 16
_ROUGHNESS = 0.15  # Tokens that are reckoned from characters can be off by this share.
_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "tool_choice")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOLS = "tools"
_OF_THE_OPENING = (_TOOLS, "system", "developer")


class _Piece(NamedTuple):
    """A message, or the tools. Its text is not kept."""

    role: str
    digest: int
    size: int
    lines: "array[int]"


class _Outline(NamedTuple):
    pieces: list[_Piece]
    prompt: int  # tokens
    answer: int
    backend: Backend
    ready_since: float
    options: int
    dropped: int


def _texts(body: Json) -> list[tuple[str, str]]:
    """Each tool takes one line."""
    tools = [jsonio.dumps(each).decode() for each in objects_in(body.get("tools"))]
    texts = [(_TOOLS, "\n".join(tools))]
    for message in body["messages"]:
        media = ["[media]" for part in parts_of(message) if not is_text(part)]
        role = message["role"] if message["role"] in _ROLES else "other"
        texts.append((role, "\n".join([*filter(None, texts_of(message)), *media])))
    return texts


def _lines(text: str) -> list[str]:
    return text.split("\n", _MOST_LINES)


def _first_difference(old: "list[int] | array[int]", new: "list[int] | array[int]") -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(old), len(new)))


def line_at(change: Change, body: Json) -> str:
    return "".join(_lines(_texts(body)[change.message][1])[change.line - 1 : change.line])


class Rereads:
    """Owns an outline of the latest prompt of each conversation, and of each agent."""

    def __init__(self) -> None:
        self._outlines: Recent[object, _Outline] = Recent(_REMEMBERED_PROMPTS)
        self._busy_until = 0.0

    def explain(self, request: Request, attempt: Attempt, cached: int | None) -> Reread | None:
        """`cached` is None where the engine does not report it."""
        if not self._takes(request, attempt):
            return None
        texts = _texts(request.body)
        owner = request.client, attempt.model.name
        own = *owner, hash(next((text for role, text in texts if role == "user"), ""))
        agent = *owner, hash(texts[0][1]), texts[1][0]  # This goes by its tools and first role.
        earlier = None if request.prefixes.is_first_turn else self._outlines.get(own)
        is_own = earlier is not None
        earlier = earlier or self._outlines.get(agent)
        outline = _outline(request, attempt, texts, earlier)
        self._outlines.put(own, outline)
        self._outlines.put(agent, outline)
        if earlier is None:
            return None
        comparison = _Comparison(earlier, outline, texts)
        tokens = comparison.known - (comparison.unchanged if cached is None else cached)
        is_rough = comparison.change or cached is None
        if tokens < max(_FEWEST_TOKENS, _ROUGHNESS * comparison.unchanged * bool(is_rough)):
            return None
        cause = comparison.cause(cached, is_own=is_own)
        seconds = (
            _seconds_of_reading(attempt) * tokens / max(attempt.prompt - (cached or 0), tokens)
        )
        change = comparison.change if cause is RereadCause.CHANGED else None
        return Reread(cause, tokens, seconds, is_own, change)

    def _takes(self, request: Request, attempt: Attempt) -> bool:
        if attempt.prompt < _FEWEST_TOKENS or request.prefixes.size > _LARGEST_PROMPT:
            return False
        is_busy = self._busy_until > attempt.ended + _AT_ONCE * _SECONDS_APART
        if is_busy or len(request.body["messages"]) > _MOST_MESSAGES:
            return False
        self._busy_until = max(self._busy_until, attempt.ended) + _SECONDS_APART
        return True


def _outline(
    request: Request, attempt: Attempt, texts: list[tuple[str, str]], earlier: _Outline | None
) -> _Outline:
    known = {piece.digest: piece for piece in earlier.pieces} if earlier else {}
    pieces = []
    for role, text in texts:
        piece = known.get(digest := hash((role, text)))
        pieces.append(piece or _Piece(role, digest, len(text), array("q", map(hash, _lines(text)))))
    backend = attempt.target.backend
    options = hash(jsonio.dumps([request.body.get(name) for name in _TEMPLATE_FIELDS]))
    answer = attempt.output - attempt.reasoning
    ready_since = backend.lifecycle.ready_since
    return _Outline(pieces, attempt.prompt, answer, backend, ready_since, options, attempt.dropped)


def _seconds_of_reading(attempt: Attempt) -> float:
    stated = as_object(attempt.timings).get("prompt_ms")
    whole = (attempt.first_token or attempt.ended) - attempt.began - attempt.waking
    if isinstance(stated, int | float) and 0 < stated <= 1000 * whole:
        return stated / 1000
    return whole if attempt.first_token else 0


class _Comparison:
    """Two prompts of one conversation or one agent."""

    def __init__(self, old: _Outline, new: _Outline, texts: list[tuple[str, str]]) -> None:
        self._old = old
        self._new = new
        self._per_character = new.prompt / max(sum(piece.size for piece in new.pieces), 1)
        at = _first_difference(*([each.digest for each in one.pieces] for one in (old, new)))
        self.change: Change | None = None
        # These count the tokens that were sent before, and those of them that precede any change.
        self.known = self.unchanged = min(old.prompt + old.answer, new.prompt)
        if at < min(len(old.pieces), len(new.pieces)):
            self._compare_from(at, _lines(texts[at][1]))

    def _compare_from(self, at: int, lines: list[str]) -> None:
        pieces = self._new.pieces
        old_lines = self._old.pieces[at].lines
        line = _first_difference(old_lines, pieces[at].lines)
        self.change = Change(at, pieces[at].role, line + 1)
        before = sum(each.size for each in pieces[:at]) + sum(map(len, lines[:line]))
        seen = {*old_lines, *(each.digest for each in self._old.pieces)}
        after = sum(len(each) + 1 for each in lines[line:] if hash(each) in seen)
        after += sum(each.size for each in pieces[at + 1 :] if each.digest in seen)
        self.known = min(round((before + after) * self._per_character), self._new.prompt)
        self.unchanged = round(before * self._per_character)

    def cause(self, cached: int | None, *, is_own: bool) -> RereadCause:
        old, new = self._old, self._new
        if cached is None:
            return RereadCause.CHANGED
        if old.backend is not new.backend:
            return RereadCause.MOVED
        if old.ready_since != new.ready_since and 2 * cached < self.unchanged:
            return RereadCause.RESTARTED
        # A template may put the tools after the system prompt, so a change there can cost them too.
        if self.change and (self.change.role in _OF_THE_OPENING or 2 * cached >= self.unchanged):
            return RereadCause.CHANGED
        if old.dropped != new.dropped:
            return RereadCause.TRUNCATED
        if old.options != new.options:
            return RereadCause.OPTIONS
        is_new_turn = is_own and new.pieces[-1].role not in ("tool", "assistant")
        if is_new_turn and cached >= (1 - _ROUGHNESS) * self._tokens_before_the_last_turn():
            return RereadCause.TEMPLATE
        is_only_the_reply = is_own and cached > old.prompt - _FEWEST_TOKENS
        return RereadCause.REPLY if is_only_the_reply else RereadCause.DROPPED

    def _tokens_before_the_last_turn(self) -> float:
        pieces = self._old.pieces
        last = max((at for at, each in enumerate(pieces) if each.role == "user"), default=0)
        whole = max(sum(each.size for each in pieces), 1)
        return self._old.prompt * sum(each.size for each in pieces[: last + 1]) / whole
