// The list of models, what the probe found of each, and pulling another.

import { call } from "./api.js";
import { remarkOn } from "./backends.js";
import { childrenOf, find, joined, moment, notify, number, setText, showButton, showItems, size, someOf } from "./dom.js";
import { loadOfModel, probeOf, showCancelButton, showJobButton, startJob } from "./jobs.js";
import { linkTo } from "./views.js";
import { reasonsIn } from "./words.js";

const VERDICTS = { ok: "yes", repaired: "repaired", fails: "no", unknown: "unknown", not_applicable: "does not apply" };
const pullForm = find("#pulls form");
let reportCards = [];

export async function refreshProbes() {
  reportCards = (await call("GET", "probes")).cards;
}

function openFindings(card) {
  setText(find("#findings-title"), card.model === card.backend ? card.model : `${card.model} on ${card.backend}`);
  setText(find("#findings .cut"), `Probed at ${moment(new Date(1000 * card.time))}. ${card.summary}`);
  showItems("findings", card.checks, (check) => check.title, (check) => ({
    ...check,
    state: check.verdict,
    verdict: VERDICTS[check.verdict],
    more: joined([check.turnout && `Turnout: ${check.turnout}`, check.advice && `You: ${check.advice}`]),
  }));
  find("#findings").showModal();
}

function showFindings(model, element) {
  const cards = reportCards.filter((card) => card.model === model.name);
  const buttons = childrenOf(element.querySelector(".findings"), "button", cards.length);
  cards.forEach((card, n) => {
    buttons[n].className = "link";
    showButton(buttons[n], joined([model.backends.length > 1 && card.backend, card.summary], ": "), { action: () => openFindings(card) });
  });
  return cards.length;
}

function describe(model, element, status, backendsByName) {
  const { name } = model;
  const backends = model.backends.map((each) => backendsByName.get(each)).filter(Boolean);
  const [loading, probing] = [loadOfModel(model, status), probeOf(model, status)];
  const isThere = ["loaded", "loading"].includes(model.state);
  const canServe = !["down", "disabled", "missing"].includes(model.state);
  const isOurs = backends.some((each) => each.can_unload || each.machine);
  const button = (kind) => element.querySelector(`button.${kind}`);
  const toTheChat = () => (location.hash = linkTo("playground", { model: name }));
  showButton(button("chat"), "Chat", { name: `with ${name}`, isShown: canServe && model.can_chat, action: toTheChat });
  showJobButton(button("load"), isThere ? "Unload" : "Load", loading, { kind: isThere ? "unload" : "load", name, isShown: isThere ? isOurs : canServe });
  showJobButton(button("probe"), "Probe", probing, { kind: "probe", name, isShown: canServe && model.can_chat });
  showCancelButton(button("cancel"), probing ?? loading);
  const remarks = backends.map((each) => [each.name, remarkOn(each, status)]).filter(([, remark]) => remark);
  const hasFindings = showFindings(model, element);
  return {
    name,
    about: joined([model.aliases.length && `also ${model.aliases.join(", ")}`, String(model.backends) !== name && `on ${someOf(model.backends) || "no backend"}`]),
    state: model.state,
    reason: backends.length === 1 ? remarks[0]?.[1] : reasonsIn(Object.fromEntries(remarks)),
    size: model.size_bytes ? size(model.size_bytes) : "unknown",
    window: model.cap ? number(model.cap) : "unknown",
    capabilities: model.capabilities.join(", ") || "none reported",
    probing: probing ? probing.text : hasFindings ? "" : "not probed yet",
  };
}

function describePull(job, element) {
  const bar = element.querySelector("progress");
  bar.ariaLabel = `Download of ${job.name}`;
  if (job.total) Object.assign(bar, { max: job.total, value: job.completed ?? 0 });
  else bar.removeAttribute("value");
  showCancelButton(element.querySelector("button"), job);
  return { name: job.name, text: joined([job.text || "Asking the hub…", job.total && `${size(job.completed ?? 0)} of ${size(job.total)}`]) };
}

export function showModels(status) {
  const backendsByName = new Map(status.backends.map((each) => [each.name, each]));
  showItems("models", status.models, (model) => model.name, (model, row) => describe(model, row, status, backendsByName));
  showItems("pulls", status.jobs.filter((job) => job.kind === "pull" && job.state === "running"), (job) => job.id, describePull);
  pullForm.hidden = !status.config.folders.length;
  notify(find("#pull-help"), pullForm.hidden
    ? "This Turnout serves no folder, so it could not run a model that it pulled. Add `folders: ~/models` to its config file, or start it with `--folder`."
    : "Name a GGUF repository on the Hugging Face hub. Turnout takes the best quantisation that fits, unless you add one such as `:Q4_K_M`.");
}

pullForm.onsubmit = (event) => {
  event.preventDefault();
  startJob(pullForm.querySelector("button"), "pull", find("#repository").value.trim());
};
