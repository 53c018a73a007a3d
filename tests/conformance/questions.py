"""The test model is tiny, so it is shown the reply that it is to give, and asked the same again."""

from tests.support.client import tool, user
from tests.support.histories import calling, result

QUESTION, COUNT = "What is the capital of France?", "Count from 1 to 40: 1, 2, 3,"
THOUGHT_OUT = "France has one capital."
TOOLS = [tool("read_file", path={"type": "string"})]


def shown(*turn, question=QUESTION):
    return [user(question), *turn] * 3 + [user(question)]


def tool_history(reasoning_field="reasoning_content"):
    call = calling("c1", **{reasoning_field: "I will read it."})
    return shown(call, result("c1", "Done."), question="Read the file a.")
