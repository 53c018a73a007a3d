"""A ComfyUI that holds memory on a card of a sysfs tree."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from tests.support.cards import GIB
from tests.support.waiting import until


class StandInComfyUi:
    def __init__(self, box, card, pid, gib):
        self.box, self.card, self.pid = box, card, pid
        self.held, self.jobs, self.looks, self.frees = int(gib * GIB), 0, 0, []
        self.hidden_by = 1  # with dynamic VRAM, torch sees only a small part
        box.sysfs.hold(card, pid, self.held)

    async def __call__(self, scope, receive, send):
        response = JSONResponse({"devices": [{"torch_vram_total": self.held // self.hidden_by}]})
        if scope["path"] == "/prompt":
            self.looks += 1
            response = JSONResponse({"exec_info": {"queue_remaining": self.jobs}})
        elif scope["path"] == "/free":  # it only sets a flag, and acts a little later
            self.frees.append(await Request(scope, receive).json())
            asyncio.get_running_loop().call_later(0.6, self.unload)
            response = Response()
        await response(scope, receive, send)

    def unload(self):
        self.box.sysfs.hold(self.card, self.pid, -self.held)
        self.held = 0


async def with_comfyui(box, holder, backends, jobs=0, config=(), **section):
    """ComfyUI holds 6.7 GiB of the left card."""
    comfyui = StandInComfyUi(box, "card1", holder.pid, 6.7)
    comfyui.jobs = jobs
    proxy = await box.proxy(
        backends, left={"comfyui": {"url": await box.lab.serve(comfyui), **section}}, **dict(config)
    )
    await until(lambda: comfyui.looks > 2)
    return comfyui, proxy
