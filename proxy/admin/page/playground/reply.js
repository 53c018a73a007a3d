// Getting one model's reply through the admin's route, and saying truly how it goes.

import { call, keyHeader, refusalIn } from "../api.js";
import { joined, number, pause, seconds } from "../dom.js";
import { changesTo, progressOf } from "../words.js";

export const RELOADED = "Stopped, since the page was reloaded";
const BROKEN = "The connection to Turnout broke before the reply had ended.";
const LOOKS_FOR_THE_END = 10;
const LEAVING_MS = 5000;
let leftAt = -Infinity;

// Some browsers end a fetch before they hide the page.
addEventListener("beforeunload", () => (leftAt = performance.now()));

export function newReply(model) {
  const id = [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
  return { model, id, thinking: "", answer: "", status: "Waiting for the model…", hasEnded: false, hasFailed: false };
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.trim() === "data: [DONE]") return;
      if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error(BROKEN);
}

async function stream(reply, { messages, limit, thinks }, signal, changed) {
  const headers = { ...keyHeader(), "content-type": "application/json", "x-request-id": reply.id };
  if (!thinks) headers["x-turnout-reasoning"] = "off";
  const body = JSON.stringify({ model: reply.model, messages, stream: true, max_tokens: limit || undefined });
  const response = await fetch("admin/playground", { method: "POST", headers, body, signal });
  if (!response.ok) throw refusalIn(await response.json().catch(() => null), response.status);
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw refusalIn(chunk, response.status);
    const delta = chunk.choices?.[0]?.delta ?? {};
    reply.thinking += delta.reasoning_content ?? delta.reasoning ?? "";
    reply.answer += delta.content ?? "";
    changed();
  }
}

const recordOf = (reply) => call("GET", "requests/-", { name: reply.id }).catch(() => null);

function fallbackIn({ asked_for: asked, model }) {
  return asked !== model && `Answered by ${model}, since ${asked} could not serve`;
}

function liveStatusOf(reply, request) {
  const { backend } = request;
  if (request.waiting) return `Waiting. ${progressOf(request)}`;
  if (backend === "none") return reply.status;
  const doing = reply.answer ? "is answering…" : reply.thinking ? "is thinking…" : progressOf(request) ?? "is reading the prompt…";
  return joined([fallbackIn(request), `${backend} ${doing}`], " · ");
}

function factsOf(reply, request) {
  const streams = request.attempts.filter((attempt) => attempt.first_token !== null);
  const writing = streams.reduce((sum, each) => sum + (each.ended ?? request.seconds) - each.first_token, 0);
  const tokens = request.completion_tokens ?? 0;
  const backends = [...new Set(request.attempts.map((attempt) => attempt.backend))].join(", then ");
  const endedInALoop = request.attempts.at(-1)?.stopped === "loop";
  return [
    streams.length && fallbackIn(request),
    request.finish_reason === "length" && !endedInALoop && "cut off by the output limit or the window",
    ...changesTo(request),
    request.outcome === "ok" && !reply.answer && !request.empty_reply && "it gave no answer",
    backends !== reply.model && backends && `on ${backends}`,
    streams.length && `first token after ${seconds(streams[0].first_token)}`,
    tokens && `${number(tokens)} ${tokens === 1 ? "token" : "tokens"}`,
    tokens > 1 && writing >= 0.01 && `${number(Math.round(tokens / writing))} tokens a second`,
  ];
}

async function follow(reply, changed) {
  for (await pause(300); !reply.hasEnded; await pause(1000)) {
    const request = await recordOf(reply);
    if (request?.ended === null && !reply.hasEnded) reply.status = liveStatusOf(reply, request);
    changed();
  }
}

// Turnout may learn that a stream was closed a moment after the browser does.
async function addTheFacts(reply, changed) {
  let request = await recordOf(reply);
  for (let looks = 1; request?.ended === null && looks < LOOKS_FOR_THE_END; looks++) {
    await pause(200);
    request = await recordOf(reply);
  }
  if (request) reply.status = joined([reply.status, ...factsOf(reply, request)], " · ");
  changed();
}

// It fills `reply` in, and calls `changed` at each step. It never throws.
export async function getReply(reply, question, signal, changed) {
  follow(reply, changed);
  try {
    await stream(reply, question, signal, changed);
    reply.status = "";
  } catch (error) {
    const stop = signal.aborted ? "Stopped" : performance.now() - leftAt < LEAVING_MS && RELOADED;
    reply.hasFailed = !stop;
    reply.status = stop || (error.status ? error.message : BROKEN);
  }
  reply.hasEnded = true;
  changed();
  addTheFacts(reply, changed);
}
