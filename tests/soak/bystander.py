"""Another client, which only streams: python -m tests.soak.bystander PORT

For each line on standard input, it prints the longest gap between two tokens since the last one.
"""

import asyncio
import sys
import time

import uvloop

from tests.bench import load


class Bystander(load.Caller):
    longest_gap, last_token = 0.0, None

    def on_body(self, data):
        now = time.monotonic()
        self.longest_gap = max(self.longest_gap, now - (self.last_token or now))
        self.last_token = now
        super().on_body(data)


async def main(port):
    caller = await Bystander.connect(port)
    streaming = caller.ask(load.chat(1000, model="other", stream=True, max_tokens=4000)())
    while caller.last_token is None:
        await asyncio.sleep(0.01)
    while await asyncio.to_thread(sys.stdin.readline):
        assert not streaming.done(), "the stream ended too soon"
        print(max(caller.longest_gap, time.monotonic() - caller.last_token), flush=True)
        caller.longest_gap = 0.0
    load.hang_up([caller])


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
