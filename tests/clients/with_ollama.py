# The test puts the lines that make `client` before this.
# ruff: noqa: F821
import json

import ollama

messages = [{"role": "user", "content": "What is the capital of France?"}]
schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]

parts = [part.message for part in client.chat("qwen", messages, think=True, stream=True)]
calling = client.chat("caller", messages, tools=tools).message
history = [*messages, calling, {"role": "tool", "content": "Sunny"}]
try:
    missing = client.chat("none", messages)
except ollama.ResponseError as error:
    missing = error.status_code
seen = {
    "names": [each.model for each in client.list().models],
    "capabilities": client.show("qwen").capabilities,
    "thought_parts": sum(bool(part.thinking) for part in parts),
    "answer": "".join(part.content for part in parts),
    "call": dict(calling.tool_calls[0].function),
    "after_call": client.chat("qwen", history, think=False).message.content,
    "json": json.loads(client.generate("qwen", "A city?", think=False, format=schema).response),
    "width": len(client.embed("minilm", ["a", "b"]).embeddings[1]),
    "running": len(client.ps().models),
    "missing": missing,
}
print(json.dumps(seen))
