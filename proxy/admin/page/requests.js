// The list of requests, running and past.

import { call } from "./api.js";
import { find, joined, moment, notify, number, offer, seconds, setText, showItems } from "./dom.js";
import { linkTo } from "./views.js";
import { OUTCOMES, changesTo, progressOf } from "./words.js";

const [PAGE, MOST] = [50, 1000];
const filters = find("#filters");
const keyOf = (request) => `${request.began ?? request.ended} ${request.id}`;
const newList = (limit) => ({ limit, running: [], past: [], after: 0, hasMore: false });
let list = newList(PAGE);
let run = null;

function describe(request, element) {
  element.querySelector("a").href = linkTo("requests", { request: request.id, began: request.began });
  const wasSent = request.backend !== "none";
  const asked = request.asked_for ?? request.model;
  const waited = request.waiting_seconds + request.loading_seconds;
  const state = request.waiting ? "waiting" : request.outcome;
  return {
    id: request.id,
    began: moment(new Date(1000 * (request.began ?? request.ended))),
    model: asked === request.model ? asked : `${asked}, served by ${request.model}`,
    client: joined([request.client, request.user], " · "),
    state,
    outcome: OUTCOMES[state] ?? state,
    error: progressOf(request) ?? request.error ?? request.code?.replaceAll("_", " "),
    took: seconds(request.seconds),
    waited: waited >= 0.05 ? `waited ${seconds(waited)}` : "",
    tokens: wasSent ? joined([request.prompt_tokens && `${number(request.prompt_tokens)} in`, `${number(request.completion_tokens)} out`]) : "",
    backend: wasSent ? request.backend : "",
    changed: joined([...changesTo(request), request.reread && `${number(request.reread_tokens)} tokens read again`]),
  };
}

const draw = () => showItems("recent", [...list.running, ...list.past], keyOf, describe);

// While Turnout does not answer, nobody knows whether these still run.
export function doubtRunningRequests() {
  if (!list.running.length) return;
  list.running = list.running.map((each) => ({ ...each, outcome: "unknown", waiting: null, prompt_progress: null }));
  draw();
}

// After the first time it asks only for what is new, so that the disk is not searched every second.
export async function refreshRequests() {
  const mine = list;
  const { limit, after } = mine;
  const chosen = Object.fromEntries(new FormData(filters));
  const answer = await call("GET", "requests", { ...chosen, limit, after });
  if (mine !== list || mine.after !== after) return;
  const running = answer.requests.filter((request) => request.ended === null);
  const fresh = answer.requests.slice(running.length);
  const keys = new Set(fresh.map(keyOf));
  const past = [...fresh, ...mine.past.filter((request) => !keys.has(keyOf(request)))];
  Object.assign(mine, { running, past: past.slice(0, limit), after: answer.now });
  mine.hasMore ||= answer.has_more || past.length > limit;
  setText(find("#recent .empty"), Object.values(chosen).some(Boolean) ? "There are no such requests." : "No request has come yet.");
  draw();
  notify(find("#recent .cut"), joined([
    answer.running > running.length && `Only the oldest ${running.length} of ${number(answer.running)} running requests are shown.`,
    mine.hasMore && `These are the latest ${number(limit)} that have ended.`,
  ], " "));
  find("#older").hidden = !mine.hasMore || limit >= MOST;
}

function startOver(limit) {
  list = newList(limit);
  refreshRequests().catch(() => {}); // The next refresh tries again, and says what is wrong.
}

export function offerFilters(status) {
  // A new run knows how the requests of the last one ended.
  if (run && run !== status.run) startOver(list.limit);
  run = status.run;
  const seen = (field) => list.past.map((request) => request[field]).concat(find(`#${field}`).value).sort();
  offer(find("#client"), ["", ...status.clients, ...seen("client")]);
  offer(find("#model"), ["", ...status.models.map((model) => model.name), ...seen("model")]);
}

find("#outcome").append(
  new Option("any", ""),
  ...Object.entries(OUTCOMES).filter(([code]) => code !== "waiting").map(([code, words]) => new Option(words, code)),
);
filters.onchange = () => startOver(PAGE);
find("#older").onclick = () => startOver(Math.min(list.limit * 2, MOST));
find("#lookup").onsubmit = (event) => {
  event.preventDefault();
  location.hash = linkTo("requests", { request: find("#id").value.trim() });
};
