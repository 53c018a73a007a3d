// The backends, the profile and the queue.

import { find, joined, moment, notify, number, offer, setText, showItems, someOf } from "./dom.js";
import { openLog } from "./log.js";
import { steer } from "./steering.js";

const MOST_REASONS = 3;
const ABSENT = ["stopped", "asleep", "down", "disabled"];

function offerActions(backend, element, status) {
  const [toggle, load, log] = element.querySelectorAll("button");
  const { name } = backend;
  toggle.ariaLabel = `${name} enabled`;
  toggle.ariaChecked = backend.enabled;
  toggle.disabled = status.role === "viewer";
  toggle.hidden = !backend.can_switch;
  toggle.onclick = () => steer(`backends/-/${backend.enabled ? "disable" : "enable"}`, { name: backend.entry });
  const verb = ABSENT.includes(backend.state) ? "Load" : "Unload";
  setText(load, verb);
  load.ariaLabel = `${verb} ${name}`;
  load.hidden = !backend.can_unload || !backend.enabled;
  load.onclick = () => steer(`models/-/${verb.toLowerCase()}`, { name, backend: name });
  log.ariaLabel = `Log of ${name}`;
  log.hidden = !backend.is_started_by_turnout;
  log.onclick = () => openLog(name);
}

function modelsOn(backend, status) {
  const served = status.models.filter((m) => m.backends.includes(backend.name)).map((m) => m.name);
  if (!backend.machine) return served;
  const state = (m) => (m.obstacle ? " (cannot start)" : m.is_loaded ? " (loaded)" : "");
  return backend.machine.models.toSorted((a, b) => b.is_loaded - a.is_loaded).map((m) => m.name + state(m));
}

function describeBackend(backend, element, status) {
  offerActions(backend, element, status);
  const running = backend.in_flight + backend.in_flight_elsewhere;
  const until = backend.disabled_until && `until ${moment(new Date(backend.disabled_until))}`;
  return {
    name: backend.name,
    state: backend.trouble ? (backend.state === "up" ? "doubtful" : "down") : backend.state,
    condition: backend.trouble ?? backend.state,
    reason: backend.reason ?? (backend.state === "up" && backend.is_leaving ? "it stops once its replies have finished" : until),
    about: joined([backend.engine, backend.url, ...backend.gpus], " · "),
    models: someOf(modelsOn(backend, status), 6),
    slots: joined([backend.slots ? `${running} of ${backend.slots}` : `${running}`, backend.machine?.queued > 0 && `${backend.machine.queued} queued there`], ", "),
    speed: number(backend.tokens_per_second),
  };
}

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

function showProfile({ profile, profiles }) {
  const select = find("#profile");
  find("#profiles").hidden = !profiles.length;
  offer(select, ["none", ...profiles]);
  // Not at each refresh, or a choice would be undone before it is applied.
  if (select.dataset.inForce !== (profile ?? "none")) select.value = select.dataset.inForce = profile ?? "none";
}

find("#profiles").onsubmit = async (event) => {
  event.preventDefault();
  await steer("profiles/-", { name: find("#profile").value });
  delete find("#profile").dataset.inForce;
};

export function showBackends(status) {
  showProfile(status.config);
  showItems("backends", status.backends, (each) => each.name, (each, row) => describeBackend(each, row, status));
  showItems("queue", status.queue, (waiter, n) => n, (waiter) => (
    { ...waiter, waited: `${Math.round(waiter.seconds)} s`, why: reasonsIn(waiter.reasons) }
  ));
  const shown = status.queue.length;
  notify(find("#queue .cut"), status.queued > shown && `These are the first ${shown} of ${number(status.queued)}.`);
}
