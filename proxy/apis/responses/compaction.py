"""A conversation's summary, which a client keeps as a `compaction` item and sends back."""

import base64
import contextlib

from proxy.apis.blocks import new_id
from proxy.core.jsonio import Json

REQUEST = (
    "The conversation so far is about to be replaced by your summary of it. Write that summary "
    "now, for yourself to go on from: the task, what has been decided and done, the names, paths "
    "and values that matter, and what remains. Write only the summary, and call no tool."
)
_OURS = "turnout-summary:"


def as_item(summary: str) -> Json:
    """Nothing is encrypted. Clients only expect a field that they cannot read."""
    content = base64.b64encode(summary.encode(errors="replace")).decode()
    return {"type": "compaction", "id": new_id("cmp"), "encrypted_content": _OURS + content}


def summary_in(content: str) -> str | None:
    """Returns None for a summary that another provider has made."""
    if content.startswith(_OURS):
        with contextlib.suppress(ValueError):
            return base64.b64decode(content.removeprefix(_OURS)).decode(errors="replace")
    return None
