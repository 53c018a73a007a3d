"""The simulator, with a model that behaves as the real ones do in this suite."""

import json

from proxy.simulator.model import Script
from tests.conformance.cores.parrot import first_answer
from tests.conformance.subjects import WINDOW


def _script(body):
    *history, _ = body["messages"]
    example = next((m for m in reversed(history) if m["role"] == "assistant"), None)
    if example is None:
        answer = first_answer(json.dumps(body["messages"]))
        pace = 0.01 if "Count" in str(body) else 0
        return Script(answer, "", pressed_answer=answer, seconds_per_token=pace)
    calls = (
        [call["function"] for call in example.get("tool_calls") or ()] if "tools" in body else ()
    )
    return Script(
        example.get("reasoning_content") or example.get("reasoning") or "",
        example.get("content") or "",
        calls=[(call["name"], json.loads(call["arguments"])) for call in calls],
    )


async def stand_in(lab, subject):
    return await lab.server(subject.engine, _script, window=WINDOW, slots=2, **subject.simulated)
