// A server's output, followed while it is open.

import { call } from "./api.js";
import { find, notify, setText } from "./dom.js";

const MOST_LINES = 2000;
const dialog = find("#log");
const view = dialog.querySelector("pre");
let shown = null;

export function openLog(name) {
  shown = { name, after: 0, lines: [] };
  setText(find("#log-title"), `Log of ${name}`);
  setText(view, "");
  notify(dialog.querySelector(".notice"), "");
  dialog.showModal();
  refreshLog();
}

export async function refreshLog() {
  if (!dialog.open) return;
  const log = shown;
  const { name, after } = log;
  const answer = await call("GET", "backends/-/log", { name, after }).catch((error) => ({ error }));
  if (log !== shown || log.after !== after) return;
  notify(dialog.querySelector(".notice"), answer.error?.message);
  if (answer.error) return;
  const isAtTheEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - 5;
  Object.assign(log, { after: answer.next, lines: [...log.lines, ...answer.lines].slice(-MOST_LINES) });
  setText(view, log.lines.join("\n") || "It has written nothing yet.");
  dialog.querySelector(".cut").hidden = log.lines.length < MOST_LINES;
  if (isAtTheEnd) view.scrollTop = view.scrollHeight;
}
