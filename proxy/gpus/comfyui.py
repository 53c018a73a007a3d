"""A ComfyUI that shares a card: whether it is working, and asking it to let go of its models."""

import asyncio
import math
import re
import sys

from proxy.core.clock import Clock
from proxy.core.jsonio import as_object, objects_in, positive_int
from proxy.gpus.cards import Card, Holder, is_comfyui
from proxy.upstream.client import Pool, UpstreamError
from proxy.upstream.peer import PEER_ERRORS, BadAnswer, Peer

_TIMEOUT = 3.0
_TIDYING_SECONDS = 2.0
_PAUSE_BETWEEN_JOBS = 60.0
_ITS_SCRIPT = re.compile(r"python\S* (?:\S*/)?main\.py", re.IGNORECASE)
_MAY_BE_ITS_PROCESS = re.compile(r"python|unknown process")


def _is_its_process(holder: Holder) -> bool:
    """On a card that the config says it shares, its script's plain name is proof enough."""
    return is_comfyui(holder) or _ITS_SCRIPT.match(holder.name) is not None


def _share_of(card: Card, used_by_ours: int) -> int:
    """What its process holds, or else what nothing else explains."""
    if own := sum(h.size or 0 for h in card.holders if _is_its_process(h)):
        return own
    if card.total is None or card.free is None or card.unified:
        return 0
    others = sum(h.size or 0 for h in card.holders if not _MAY_BE_ITS_PROCESS.match(h.name))
    return max(card.total - card.free - max(others, used_by_ours), 0)


class ComfyUi:
    def __init__(self, http: Pool, url: str, clock: Clock) -> None:
        self._now = clock
        self._peer = Peer(http, url, None)
        self.working = False
        self.idle_since: float | None = None  # It is None while ComfyUI works or does not answer.
        self._worked_at = -math.inf
        self._in_torch: int | None = None  # It is None while ComfyUI does not answer.
        self._unfreed: dict[str, int] = {}  # what stayed on each card when it was last asked

    def held_on(self, card: Card, used_by_ours: int) -> int:
        """What asking may free. Its own figure leaves out dynamic VRAM, which can be nearly all."""
        if self._in_torch is None:
            return 0
        held = max(self._in_torch, _share_of(card, used_by_ours))
        self._unfreed[card.identity] = unfreed = min(self._unfreed.get(card.identity, 0), held)
        return held - unfreed

    def has_rested(self, seconds: float | None) -> bool:
        since = self.idle_since
        return bool(seconds and since is not None and self._now() - since >= seconds)

    def has_just_worked(self) -> bool:
        return self._now() - self._worked_at < _PAUSE_BETWEEN_JOBS

    def may_let_go(self, free_after: float | None, timeout: float, lag: float) -> bool:
        """Whether its job, or the rest that follows one, may be seen to end within `timeout`."""
        now = self._now()
        rest = free_after if free_after and free_after < timeout else 0
        # Its rest also counts from when it was first seen, since nothing is known of before.
        since = self.idle_since if rest and self.idle_since else self._worked_at
        return self.working or now - since < rest + _TIDYING_SECONDS or now - self._worked_at < lag

    async def look(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT):
                devices = objects_in((await self._peer.get("/system_stats")).get("devices"))
                queue = as_object((await self._peer.get("/prompt")).get("exec_info"))
        except (TimeoutError, *PEER_ERRORS) as error:
            if self.working and isinstance(error, TimeoutError):  # A heavy job can stall it.
                return
            self.working = False
            self.idle_since = None
            self._in_torch = None
            return
        self._in_torch = (positive_int(devices[0].get("torch_vram_total")) or 0) if devices else 0
        self.working = queue.get("queue_remaining") != 0
        if self.working:
            self._unfreed.clear()
            self._worked_at = self._now()
        self.idle_since = None if self.working else self.idle_since or self._now()

    async def free(self, card: Card) -> bool:
        """False if it was not asked after all, because a job has come in."""
        await self.look()
        if self.idle_since is None:
            return False
        self.idle_since = self._now()  # This keeps it from being asked again at once.
        # The figure stands until the readings show what has gone.
        self._unfreed[card.identity] = sys.maxsize
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._peer.post("/free", {"unload_models": True, "free_memory": True})
        except BadAnswer as answer:
            return answer.status == 200  # The answer has an empty body.
        except (TimeoutError, UpstreamError):
            return False
        return True
