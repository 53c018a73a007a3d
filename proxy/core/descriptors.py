"""Telling Turnout's own lack of file descriptors from a fault of what it tried to reach."""

import errno
import os

SHORTAGE = "Turnout has run out of file descriptors; raise its limit (`ulimit -n`, or LimitNOFILE)"


def is_shortage(error: BaseException | None) -> bool:
    """Libraries wrap the error, and a failed name lookup hides it, so also try to get one now."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        error = error.__cause__ or error.__context__
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as refusal:
        return refusal.errno in (errno.EMFILE, errno.ENFILE)
    return False
