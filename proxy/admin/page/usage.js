// Who used how much.

import { call } from "./api.js";
import { find, joined, notify, number, setText, showItems } from "./dom.js";

const MOST_ROWS = 200;
const FIGURES = ["requests", "refused", "failed", "prompt_tokens", "cached_tokens", "completion_tokens"];
const form = find("#usage form");
const chosen = () => Object.fromEntries(new FormData(form));
const figures = (valueOf) => Object.fromEntries(FIGURES.map((field) => [field, number(valueOf(field))]));
const when = (text) => new Date(text).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

export async function refreshUsage() {
  const query = chosen();
  const { rows = [], warnings = [], since, until, failure } = await call("GET", "usage", query).catch((failure) => ({ failure }));
  if (JSON.stringify(query) !== JSON.stringify(chosen())) return;
  const lines = rows.slice(0, MOST_ROWS).map((row) => ({ ...figures((field) => row[field]), name: row[query.by] ?? "(nobody named)" }));
  const total = { ...figures((field) => rows.reduce((sum, row) => sum + row[field], 0)), name: "Total", state: "total" };
  showItems("usage", rows.length ? [total, ...lines] : [], (line, n) => n, (line) => line);
  setText(find("#usage .empty"), failure?.message ?? "Nothing was used in this time.");
  setText(find("#covered"), failure ? "" : joined([`From ${when(since)} to ${when(until)}.`, query.by === "day" && "The days are those of UTC."], " "));
  const cut = rows.length > MOST_ROWS && `These are the first ${MOST_ROWS} of ${number(rows.length)}, and the total covers all. \`turnout usage\` lists them.`;
  notify(find("#usage-notes"), joined([cut, ...warnings.map((each) => `Note: ${each}.`)]));
}

form.onchange = refreshUsage;
