// Who used how much.

import { call } from "./api.js";
import { find, joined, notify, number, showItems } from "./dom.js";

const MOST_ROWS = 200;
const form = find("#usage form");
const chosen = () => Object.fromEntries(new FormData(form));

export async function refreshUsage() {
  const query = chosen();
  const { rows, warnings } = await call("GET", "usage", query).catch((error) => ({ rows: [], warnings: [error.message] }));
  if (JSON.stringify(query) !== JSON.stringify(chosen())) return;
  showItems("usage", rows.slice(0, MOST_ROWS), (row, n) => n, (row) => ({
    ...Object.fromEntries(Object.entries(row).map(([field, value]) => [field, number(value)])),
    name: row[query.by] ?? "(nobody named)",
  }));
  const cut = rows.length > MOST_ROWS && `These are the first ${MOST_ROWS} of ${number(rows.length)}; \`turnout usage\` has all.`;
  notify(find("#usage .cut"), joined([cut, ...warnings]));
}

form.onchange = refreshUsage;
