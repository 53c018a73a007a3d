// Plain words for what Turnout tells in codes.

import { joined, number, someOf } from "./dom.js";

const MOST_REASONS = 3;

export const OUTCOMES = {
  running: "running",
  waiting: "waiting",
  ok: "answered",
  failed: "any failure",
  cancelled: "cancelled",
  error: "failed",
  timeout: "timed out",
  unavailable: "no backend",
  overflow: "prompt too long",
  rejected: "refused",
  busy: "too busy",
  limited: "over its limit",
};

const RESCUES = {
  follow_up: "it only thought, so it was asked for the answer",
  promote: "it only thought, so that became the answer",
  tool_call: "a tool call was taken out of its thinking",
  keep: "it only thought, and gave no answer",
};

// Backends that have one reason share a line.
export function reasonsIn(byBackend) {
  const names = new Map();
  for (const [name, why] of Object.entries(byBackend)) {
    if (!names.has(why)) names.set(why, []);
    names.get(why).push(name);
  }
  const lines = [...names].map(([why, each]) => `${someOf(each)}: ${why}`);
  const rest = lines.length - MOST_REASONS;
  return joined([...lines.slice(0, MOST_REASONS), rest > 0 && `and ${number(rest)} more reasons`]);
}

export function progressOf({ waiting, prompt_progress: progress }) {
  if (waiting) return reasonsIn(waiting);
  return progress && `has read ${number(progress.read)} of ${number(progress.total)} prompt tokens`;
}

// This lists what Turnout did to a request or its reply.
export function changesTo(request) {
  return [
    request.over_budget && "its thinking budget ran out",
    request.looped && "it kept repeating itself, so Turnout stopped it",
    RESCUES[request.empty_reply],
    request.repaired && `repaired: ${request.repaired.replaceAll("_", " ").replaceAll(",", ", ")}`,
    request.follow_ups?.includes("_call") && "asked again for a call",
    request.retried && "tried again after a failure",
    request.clamped_to && `output limit lowered to ${number(request.clamped_to)}`,
    request.omitted && `left out: ${request.omitted}`,
    request.dropped_messages && `dropped ${number(request.dropped_messages)} old messages`,
  ];
}

export function chatModels(status) {
  return status.models.filter((model) => model.can_chat).map((model) => model.name);
}

export function likeliestModel(status) {
  const able = status.models.filter((model) => model.can_chat);
  const inState = (state) => able.find((model) => model.state === state);
  return (inState("loaded") ?? inState("stopped") ?? able[0])?.name ?? "";
}
