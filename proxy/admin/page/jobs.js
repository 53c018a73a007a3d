// Slow work, which Turnout does in the background: its buttons, and a notice when it ends.

import { showButton } from "./dom.js";
import { forget, tell } from "./notices.js";
import { sentence, steer } from "./steering.js";

const DOING = { load: "Loading", unload: "Unloading", probe: "Probing", pull: "Pulling" };
const IF_CANCELLED = { load: " A start that had begun goes on.", pull: " Pull it again to go on from there." };
const watched = new Map();

const runningJobs = (status, ...kinds) => status.jobs.filter((job) => job.state === "running" && kinds.includes(job.kind));
const isOnlyOn = (model, backend) => model?.backends.length === 1 && model.backends[0] === backend;

export const probeOf = (model, status) => runningJobs(status, "probe").find((job) => job.name === model.name);

// For a model with one backend, a load that was begun in either view shows in both.
export function loadOfModel(model, status) {
  return runningJobs(status, "load", "unload").find((job) => (job.backend ? isOnlyOn(model, job.backend) : job.name === model.name));
}

export function loadOfBackend({ name }, status) {
  const modelOf = (job) => status.models.find((model) => model.name === job.name);
  return runningJobs(status, "load", "unload").find((job) => (job.backend ? job.backend === name : isOnlyOn(modelOf(job), name)));
}

export async function startJob(control, kind, name, backend) {
  forget((notice) => notice.kind === kind); // The last try's failure is old news now.
  const job = await steer(control, `jobs/${kind}`, { name, backend });
  if (job && !watched.has(job.id)) watched.set(job.id, job);
  return job;
}

export function showJobButton(button, label, job, { kind, name, backend, isShown }) {
  const action = () => startJob(button, kind, name, backend);
  showButton(button, job ? `${DOING[job.kind]}…` : label, { name, isShown: isShown || Boolean(job), isBusy: Boolean(job), action });
}

// An unload cannot be called off.
export function showCancelButton(button, job) {
  const action = () => steer(button, `jobs/${job.id}/cancel`);
  const name = job && `${DOING[job.kind].toLowerCase()} ${job.name}`;
  showButton(button, "Cancel", { name, isShown: Boolean(job) && job.kind !== "unload", action });
}

function announce({ kind, name, state, text }) {
  const what = `${DOING[kind]} ${name}`;
  if (state === "done") tell(text, "news");
  else if (state === "cancelled") tell(`${what} was cancelled.${IF_CANCELLED[kind] ?? ""}`, "news");
  else tell(`${what} failed: ${sentence(text)}`, "bad").kind = kind;
}

export function announceEndedJobs(status) {
  for (const job of status.jobs) if (job.state === "running") watched.set(job.id, { ...job, run: status.run });
  for (const [id, known] of watched) {
    const job = status.jobs.find((each) => each.id === id);
    const isLost = !job && known.run && known.run !== status.run;
    if (isLost) announce({ ...known, state: "failed", text: "Turnout was restarted meanwhile" });
    else if (job && job.state !== "running") announce(job);
    else continue;
    watched.delete(id);
  }
}
