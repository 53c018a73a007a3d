// Making a change, and showing a refusal for as long as it may still hold.

import { call } from "./api.js";
import { find, setText } from "./dom.js";

const LONGEST_NOTICE_MS = 60000;
const box = find("#refusal");
let refusal = null;

function show(next) {
  refusal = next;
  setText(box.firstElementChild, refusal?.message ?? "");
  box.hidden = !refusal;
}

box.querySelector("button").onclick = () => show(null);

export async function steer(path, query) {
  show(null);
  try {
    await call("POST", path, query);
  } catch (error) {
    // With no answer at all, the notice about the connection says so.
    if (error.status) show({ message: error.message, since: Date.now() });
  }
  document.dispatchEvent(new Event("steered"));
}

export function forgetOutdatedRefusal(status) {
  if (!refusal) return;
  const serving = status.backends.map((each) => [each.name, each.enabled, each.state === "up"]);
  const situation = JSON.stringify([status.config, status.role, serving, status.gpus.map((card) => card.enabled)]);
  refusal.situation ??= situation;
  if (refusal.situation !== situation || Date.now() - refusal.since > LONGEST_NOTICE_MS) show(null);
}
