// The test puts the lines that make `model` before this.
import { readFileSync } from "node:fs";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const read = tool({
  inputSchema: z.object({ path: z.string() }),
  execute: ({ path }) => readFileSync(path, "utf8"),
});
const ask = process.argv.includes("stream") ? streamText : generateText;
const reply = await ask({
  model,
  system: "Be brief.",
  prompt: "What does the note say?",
  tools: { read },
  stopWhen: stepCountIs(3),
  providerOptions: {
    anthropic: { thinking: { type: "enabled", budgetTokens: 1024 } },
  },
});
console.log(await reply.text);
