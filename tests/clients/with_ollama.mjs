// The test puts the lines that make `client` before this.
const messages = [{ role: "user", content: "What is the capital of France?" }];
const schema = { type: "object", properties: { city: { enum: ["Paris"] } }, required: ["city"] };
const tools = [{ type: "function", function: { name: "weather", parameters: schema } }];

async function streamed(request) {
  const parts = [];
  for await (const part of await client.chat({ messages, stream: true, ...request })) parts.push(part.message);
  return parts;
}

const parts = await streamed({ model: "qwen", think: true });
const calls = (await streamed({ model: "caller", tools })).flatMap((part) => part.tool_calls ?? []);
const result = { role: "tool", tool_name: "weather", content: "Sunny" };
const history = [...messages, { role: "assistant", tool_calls: calls }, result];
const json = await client.generate({ model: "qwen", prompt: "Name a city.", think: false, format: schema });
console.log(JSON.stringify({
  names: (await client.list()).models.map((each) => each.model),
  capabilities: (await client.show({ model: "qwen" })).capabilities,
  thought_parts: parts.filter((part) => part.thinking).length,
  answer: parts.map((part) => part.content).join(""),
  call: calls[0].function,
  after_call: (await client.chat({ model: "qwen", messages: history, think: false })).message.content,
  json: JSON.parse(json.response),
  width: (await client.embed({ model: "minilm", input: ["a", "b"] })).embeddings[1].length,
  running: (await client.ps()).models.length,
  missing: await client.chat({ model: "none", messages }).catch((error) => error.status_code),
}));
