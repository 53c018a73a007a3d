"""`turnout`, which also prints how many tasks it has when it gets SIGUSR1."""

import asyncio
import signal

from proxy.cli import main

signal.signal(signal.SIGUSR1, lambda *_: print(f"tasks={len(asyncio.all_tasks())}", flush=True))
main(prog_name="turnout")
