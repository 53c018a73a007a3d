// The backends, with their switches.

import { find, joined, moment, number, showButton, showItems, someOf } from "./dom.js";
import { loadOfBackend, showCancelButton, showJobButton } from "./jobs.js";
import { openLog } from "./log.js";
import { profileNote, steer } from "./steering.js";

const ABSENT = ["stopped", "asleep", "down", "disabled"];
const STATES = { unprobed: "not asked yet", draining: "finishing its replies" };

function offerActions(backend, element, status, job) {
  const [toggle, load, cancel, log] = element.querySelectorAll("button");
  const { name } = backend;
  toggle.ariaLabel = `${name} enabled`;
  toggle.ariaChecked = backend.enabled;
  toggle.disabled = status.role === "viewer";
  toggle.hidden = !backend.can_switch;
  toggle.onclick = () => steer(toggle, `backends/-/${backend.enabled ? "disable" : "enable"}`, { name: backend.entry });
  const isAbsent = ABSENT.includes(backend.state);
  const label = isAbsent ? (backend.can_wake ? "Wake" : "Load") : "Unload";
  const canWork = isAbsent ? (backend.can_unload || backend.can_wake) && backend.trouble !== "card taken back" : backend.can_unload;
  showJobButton(load, label, job, { kind: isAbsent ? "load" : "unload", name, backend: name, isShown: canWork && backend.enabled });
  showCancelButton(cancel, job);
  showButton(log, "Log", { name: `of ${name}`, isShown: backend.is_started_by_turnout, action: () => openLog(name) });
}

function modelsOn(backend, status) {
  const served = status.models.filter((m) => m.backends.includes(backend.name)).map((m) => m.name);
  if (!backend.machine) return served;
  const state = (m) => (m.obstacle ? " (cannot start)" : m.is_loaded ? " (loaded)" : "");
  return backend.machine.models.toSorted((a, b) => b.is_loaded - a.is_loaded).map((m) => m.name + state(m));
}

// This says why it is in its state, or what it waits for.
export function remarkOn(backend, status) {
  const waits = ABSENT.includes(backend.state) && status.queue.map((each) => each.reasons[backend.name]).find(Boolean);
  const leaves = backend.state === "up" && backend.is_leaving && "it stops once its replies have finished";
  return waits || backend.reason || leaves || (backend.disabled_until && `until ${moment(new Date(backend.disabled_until))}`);
}

function describe(backend, element, status) {
  offerActions(backend, element, status, loadOfBackend(backend, status));
  const running = backend.in_flight + backend.in_flight_elsewhere;
  const isDoubtful = backend.state === "up" || backend.trouble === "card taken back";
  return {
    name: backend.name,
    state: backend.trouble ? (isDoubtful ? "doubtful" : "down") : backend.state,
    condition: backend.trouble ?? STATES[backend.state] ?? backend.state,
    reason: remarkOn(backend, status),
    about: joined([backend.engine, backend.url, ...backend.gpus], " · "),
    models: someOf(modelsOn(backend, status), 6),
    slots: joined([backend.slots ? `${running} of ${backend.slots}` : `${running}`, backend.machine?.queued > 0 && `${backend.machine.queued} queued there`], ", "),
    speed: number(backend.tokens_per_second),
    profile: joined([backend.entry !== backend.name && `This switches all of ${backend.entry}.`, profileNote(backend, status)]),
  };
}

export function showBackends(status) {
  showItems("backends", status.backends, (each) => each.name, (each, row) => describe(each, row, status));
  find("#no-file").hidden = Boolean(status.config.path) || !status.backends.length;
}
