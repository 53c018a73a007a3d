"""The network card of a sleeping machine: it hears magic packets, and nothing else."""

import asyncio
import contextlib
import os
import sys

MAC = "02:00:00:aa:bb:cc"
PACKET = b"\xff" * 6 + bytes.fromhex(MAC.replace(":", "")) * 16


class NetworkCard(asyncio.DatagramProtocol):
    def __init__(self):
        self.packets = []
        self.heard = asyncio.Event()

    def connection_made(self, transport):
        self.address = "{}:{}".format(*transport.get_extra_info("sockname"))

    def datagram_received(self, data, sender):
        self.packets.append(data)
        if data == PACKET:
            self.heard.set()

    def wake(self, **more):
        """The setting that reaches this card."""
        return {"mac": MAC, "to": self.address, **more}


@contextlib.asynccontextmanager
async def network_card(host="127.0.0.1", port=0):
    loop = asyncio.get_running_loop()
    transport, card = await loop.create_datagram_endpoint(NetworkCard, local_addr=(host, port))
    with contextlib.closing(transport):
        yield card


async def _until_woken():
    async with network_card("0.0.0.0", 9) as card:
        print("asleep", flush=True)
        await card.heard.wait()


if __name__ == "__main__":  # It runs its arguments once the packet has come.
    asyncio.run(_until_woken())
    os.execvp(sys.argv[1], sys.argv[1:])
