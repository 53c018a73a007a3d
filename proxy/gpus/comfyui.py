"""A ComfyUI that shares a card: whether it is working, and asking it to let go of its models."""

import asyncio
import time

from proxy.core.jsonio import as_object, objects_in, positive_int
from proxy.upstream.client import Pool, UpstreamError
from proxy.upstream.peer import PEER_ERRORS, BadAnswer, Peer

_TIMEOUT = 3.0


class ComfyUi:
    def __init__(self, http: Pool, url: str) -> None:
        self._peer = Peer(http, url, None)
        self.working = False
        self.idle_since: float | None = None  # None while it works or does not answer
        self.held = 0

    def reclaimable(self, free_after: float | None, now: float) -> int:
        rested = free_after and self.idle_since is not None and now - self.idle_since >= free_after
        return self.held if rested else 0

    async def look(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT):
                devices = objects_in((await self._peer.get("/system_stats")).get("devices"))
                queue = as_object((await self._peer.get("/prompt")).get("exec_info"))
        except (TimeoutError, *PEER_ERRORS):
            self.working, self.idle_since, self.held = False, None, 0
            return
        self.held = (positive_int(devices[0].get("torch_vram_total")) or 0) if devices else 0
        self.working = queue.get("queue_remaining") != 0
        self.idle_since = None if self.working else self.idle_since or time.monotonic()

    async def free(self) -> bool:
        """False if it was not asked after all, because a job has come in."""
        await self.look()
        if self.idle_since is None:
            return False
        self.idle_since = time.monotonic()  # so that it is not asked again at once
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._peer.post("/free", {"unload_models": True, "free_memory": True})
        except BadAnswer as answer:
            return answer.status == 200  # with an empty body
        except (TimeoutError, UpstreamError):
            return False
        return True
