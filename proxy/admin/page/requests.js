// The list of requests, running and past.

import { call } from "./api.js";
import { reasonsIn } from "./backends.js";
import { find, joined, moment, notify, number, offer, seconds, showItems } from "./dom.js";
import { openRequest } from "./timeline.js";

const [PAGE, MOST] = [50, 1000];
const OUTCOMES = [
  "", "running", "ok", "failed", "cancelled", "error", "timeout", "unavailable", "overflow", "rejected", "busy", "limited",
];
export const RESCUES = {
  follow_up: "only reasoning: asked for the answer",
  promote: "only reasoning: made it the answer",
  tool_call: "freed a tool call from the reasoning",
  keep: "only reasoning: left empty",
};
const filters = find("#filters");
const keyOf = (request) => `${request.began ?? request.ended} ${request.id}`;
const newView = (limit) => ({ limit, past: [], after: 0, hasMore: false });
let view = newView(PAGE);

const progressOf = ({ prompt_progress: progress }) =>
  progress && `has read ${number(progress.read)} of ${number(progress.total)} prompt tokens`;

function describe(request, element) {
  element.querySelector("button").onclick = () => openRequest(request.id, request.began);
  const wasSent = request.backend !== "none";
  const asked = request.asked_for ?? request.model;
  const waited = request.waiting_seconds + request.loading_seconds;
  return {
    id: request.id,
    began: moment(new Date(1000 * (request.began ?? request.ended))),
    model: asked === request.model ? asked : `${asked}, served by ${request.model}`,
    client: joined([request.client, request.user], " · "),
    state: request.waiting ? "waiting" : request.outcome,
    error: request.waiting ? reasonsIn(request.waiting) : progressOf(request) ?? request.error ?? request.code,
    took: seconds(request.seconds),
    waited: waited >= 0.05 ? `waited ${seconds(waited)}` : "",
    tokens: wasSent ? joined([request.prompt_tokens && `${number(request.prompt_tokens)} in`, `${number(request.completion_tokens)} out`]) : "",
    backend: wasSent ? request.backend : "",
    changed: joined([
      RESCUES[request.empty_reply],
      request.repaired && `repaired: ${request.repaired}`,
      request.looped && "stopped in a loop",
      request.over_budget && "thinking budget ran out",
      request.follow_ups?.includes("_call") && "asked again for a call",
      request.reread && `${number(request.reread_tokens)} tokens read again`,
      request.retried && "tried again",
      request.clamped_to && `output limit lowered to ${number(request.clamped_to)}`,
      request.omitted && `left out: ${request.omitted}`,
      request.dropped_messages && `dropped ${number(request.dropped_messages)} old messages`,
    ]),
  };
}

// After the first time it asks only for what is new, so that the disk is not searched every second.
export async function refreshRequests() {
  const mine = view;
  const { limit, after } = mine;
  const answer = await call("GET", "requests", { ...Object.fromEntries(new FormData(filters)), limit, after });
  if (mine !== view || mine.after !== after) return;
  const running = answer.requests.filter((request) => request.ended === null);
  const fresh = answer.requests.slice(running.length);
  const keys = new Set(fresh.map(keyOf));
  const past = [...fresh, ...mine.past.filter((request) => !keys.has(keyOf(request)))];
  Object.assign(mine, { past: past.slice(0, limit), after: answer.now });
  mine.hasMore ||= answer.has_more || past.length > limit;
  showItems("recent", [...running, ...mine.past], keyOf, describe);
  notify(find("#recent .cut"), joined([
    answer.running > running.length && `Only the oldest ${running.length} of ${number(answer.running)} running requests are shown.`,
    mine.hasMore && `These are the latest ${number(limit)} that have ended.`,
  ], " "));
  find("#older").hidden = !mine.hasMore || limit >= MOST;
}

function startOver(limit) {
  view = newView(limit);
  refreshRequests().catch(() => {}); // the next refresh tries again, and says what is wrong
}

export function offerFilters(status) {
  const seen = (field) => view.past.map((request) => request[field]).sort();
  offer(find("#client"), ["", ...status.clients, ...seen("client")]);
  offer(find("#model"), ["", ...status.models.map((model) => model.name), ...seen("model")]);
  offer(find("#outcome"), OUTCOMES);
}

filters.onchange = () => startOver(PAGE);
find("#older").onclick = () => startOver(Math.min(view.limit * 2, MOST));
find("#lookup").onsubmit = (event) => {
  event.preventDefault();
  openRequest(find("#id").value.trim());
};
