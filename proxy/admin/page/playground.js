// A chat with any model, through the admin's route.

import { SILENT, call, keyHeader, refusalIn } from "./api.js";
import { copyOf, find, joined, number, offer, seconds, setText } from "./dom.js";
import { RESCUES } from "./requests.js";
import { openRequest } from "./timeline.js";

const form = find("#playground form");
const prompt = find("#prompt");
let messages = [];
let stopper = null;

export function offerModels(status) {
  offer(find("#asked"), status.models.map((model) => model.name));
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
  }
}

function newId() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

async function stream(body, id, turn, signal) {
  const headers = { ...keyHeader(), "content-type": "application/json", "x-request-id": id };
  if (!find("#thinks").checked) headers["x-turnout-reasoning"] = "off";
  const response = await fetch("admin/playground", { method: "POST", headers, body: JSON.stringify(body), signal });
  if (!response.ok) throw refusalIn(await response.json().catch(() => null), response.status);
  setText(turn.querySelector("[role=status]"), `${response.headers.get("x-turnout-backend")} is replying…`);
  for await (const chunk of chunksOf(response)) {
    if (chunk.error) throw refusalIn(chunk, response.status);
    const delta = chunk.choices?.[0]?.delta ?? {};
    const thought = delta.reasoning_content ?? delta.reasoning;
    if (thought) {
      turn.querySelector("details").hidden = false;
      turn.querySelector(".thinking").append(thought);
    }
    if (delta.content) turn.querySelector(".answer").append(delta.content);
  }
}

function factsOf(request) {
  const streams = request.attempts.filter((attempt) => attempt.first_token !== null);
  const writing = streams.reduce((sum, each) => sum + (each.ended ?? request.seconds) - each.first_token, 0);
  const tokens = request.completion_tokens ?? 0;
  return [
    [...new Set(request.attempts.map((attempt) => attempt.backend))].join(", then "),
    streams.length && `first token after ${seconds(streams[0].first_token)}`,
    tokens && `${number(tokens)} tokens`,
    tokens > 1 && writing >= 0.01 && `${number(Math.round(tokens / writing))} tokens a second`,
    RESCUES[request.empty_reply],
    request.finish_reason === "length" && "cut off by its limit",
  ];
}

function setBusy(isBusy) {
  find("#send").disabled = find("#clear").disabled = isBusy;
  find("#stop").disabled = !isBusy;
}

async function ask(question) {
  const [turn, id] = [find("#turns").appendChild(copyOf("#turn")), newId()];
  const [state, timeline] = [turn.querySelector("[role=status]"), turn.querySelector("button")];
  const asked = [...messages, { role: "user", content: question }];
  setText(turn.querySelector(".question"), question);
  setText(state, "Waiting for the model…");
  Object.assign(timeline, { hidden: false, onclick: () => openRequest(id) });
  let ending = "";
  try {
    await stream({ model: find("#asked").value, messages: asked, stream: true }, id, turn, stopper.signal);
  } catch (error) {
    ending = stopper.signal.aborted ? "Stopped" : error.status ? error.message : SILENT;
    if (!stopper.signal.aborted) turn.dataset.state = "error";
  }
  const answer = turn.querySelector(".answer").textContent;
  if (answer) messages = [...asked, { role: "assistant", content: answer }];
  else prompt.value ||= question;
  const facts = await call("GET", "requests/-", { name: id }).then(factsOf, () => []);
  setText(state, joined([ending, ...facts], " · "));
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (stopper) return;
  const question = prompt.value;
  [stopper, prompt.value] = [new AbortController(), ""];
  setBusy(true);
  prompt.focus();
  try {
    await ask(question);
  } finally {
    if (document.activeElement === find("#stop")) prompt.focus();
    stopper = null;
    setBusy(false);
  }
};

prompt.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
find("#stop").onclick = () => stopper?.abort();
find("#clear").onclick = () => {
  messages = [];
  find("#turns").replaceChildren();
};
