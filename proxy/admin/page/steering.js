// Making a change, and showing a refusal for as long as it may still hold.

import { SILENT, call } from "./api.js";
import { forget, tell } from "./notices.js";

let refusal = null;
let refresh = async () => {};

export function afterSteering(work) {
  refresh = work;
}

export const sentence = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);

export function profileNote(entry, status) {
  return entry.is_set_by_profile ? `This edits the profile ${status.config.profile}.` : "";
}

// The control takes no other click until the page shows what this one did.
export async function steer(control, path, query) {
  if (control.ariaBusy === "true") return null;
  control.ariaBusy = true;
  forget((each) => each === refusal);
  let answer = null;
  try {
    answer = await call("POST", path, query);
    const profile = answer.edited_profile;
    if (profile) tell(`The profile ${profile} sets ${query.name}, so the change was made in that profile. It holds whenever ${profile} is in force.`, "warning");
  } catch (error) {
    refusal = tell(error.status ? `That was refused: ${sentence(error.message)}` : `${SILENT} The change may not have been made.`, "bad");
  }
  await refresh();
  control.ariaBusy = null;
  return answer;
}

export function forgetOutdatedRefusal(status) {
  if (!refusal) return;
  const situation = JSON.stringify([status.config, status.role, status.run]);
  refusal.situation ??= situation;
  if (refusal.situation !== situation) forget((each) => each === refusal);
}
