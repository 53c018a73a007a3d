// The summary, what to do next, the queue and the profile.

import { find, joined, notify, number, setText, showButton, showItems } from "./dom.js";
import { steer } from "./steering.js";
import { reasonsIn } from "./words.js";

function standingOf({ state, trouble }) {
  if (trouble === "card taken back") return "disabled";
  if (trouble || state === "down") return "in trouble";
  if (["stopped", "asleep"].includes(state)) return "waiting to be needed";
  return ["up", "disabled"].includes(state) ? state : "changing";
}

function showSummary(status) {
  const total = (key) => status.backends.reduce((sum, backend) => sum + backend[key], 0);
  const counts = ["up", "changing", "waiting to be needed", "disabled", "in trouble"]
    .map((words) => [status.backends.filter((each) => standingOf(each) === words).length, words])
    .map(([count, words]) => count && `${number(count)} ${words}`);
  setText(find("#summary"), joined([
    `Backends: ${joined(counts, ", ") || "none"}`,
    `${number(total("in_flight"))} running`,
    `${number(status.queued)} queued`,
    status.config.profile && `profile ${status.config.profile}`,
    status.cluster?.connected && `one of ${status.cluster.replicas} replicas`,
  ], " · "));
}

function nextStep(status) {
  if (!status.models.length) return status.config.folders.length ? "pull" : "start";
  // A warning may well say that a stopped server cannot be started.
  const hopeful = status.warnings.length ? ["up"] : ["up", "waiting to be needed"];
  const canServe = status.backends.some((backend) => hopeful.includes(standingOf(backend)));
  return canServe && !status.recent.length ? "ask" : null;
}

function showProfiles(status) {
  const { profile, profiles } = status.config;
  find("#profiles").hidden = !profiles.length;
  showItems("profiles", [...new Set(["none", ...profiles])], (name) => name, (name, button) => {
    const isInForce = name === (profile ?? "none");
    showButton(button, name, { isBusy: isInForce || status.role === "viewer", action: () => steer(button, "profiles/-", { name }) });
    button.ariaPressed = isInForce;
    return {};
  });
}

export function showOverview(status) {
  showSummary(status);
  const step = nextStep(status);
  find("#welcome").hidden = !step;
  for (const each of find("#welcome").children) each.hidden = each.dataset.step !== step;
  showProfiles(status);
  showItems("queue", status.queue, (waiter, n) => n, (waiter) => (
    { ...waiter, waited: `${Math.round(waiter.seconds)} s`, why: reasonsIn(waiter.reasons) }
  ));
  const shown = status.queue.length;
  notify(find("#queue .cut"), status.queued > shown && `These are the first ${shown} of ${number(status.queued)}.`);
}
