"""`turnout`, for which the folder `models` stops answering once it holds a file named `dead`."""

import os
import threading
from pathlib import Path

from proxy.cli import main

MOUNT, exists = str(Path("models").absolute()), os.access


def hanging(call):
    def on_the_mount(path=".", *arguments, **options):
        is_on_it = not isinstance(path, int) and str(Path(os.fsdecode(path)).absolute())
        if is_on_it and is_on_it.startswith(MOUNT) and exists(f"{MOUNT}/dead", os.F_OK):
            os.write(1, b"a call has hung\n")
            threading.Event().wait()
        return call(path, *arguments, **options)

    return on_the_mount


for name in ("scandir", "listdir", "stat", "lstat"):
    setattr(os, name, hanging(getattr(os, name)))
main(prog_name="turnout")
