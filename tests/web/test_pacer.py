"""A burst of requests begins a few to a turn of the event loop."""

import asyncio
from collections import Counter

from proxy.web.pacer import Pacer


async def test_a_burst_begins_in_order_and_those_who_leave_hold_nobody_up():
    pacer, begun, turn = Pacer(), {}, 0

    async def begin(number):
        await pacer.take_a_turn()
        begun[number] = turn

    tasks = [asyncio.create_task(begin(number)) for number in range(300)]
    await asyncio.sleep(0)
    for task in tasks[100:200]:
        task.cancel()
    while not all(task.done() for task in tasks):
        turn += 1
        await asyncio.sleep(0)
    assert list(begun) == [*range(100), *range(200, 300)]
    assert max(Counter(begun.values()).values()) == 32
    await asyncio.wait_for(pacer.take_a_turn(), 5)
