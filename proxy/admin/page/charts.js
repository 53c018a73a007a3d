// The last hour, as four lines.

import { call } from "./api.js";
import { copyOf, fill, find, number, seconds } from "./dom.js";

const [WIDTH, HEIGHT, SHORTEST_SPAN, LONGEST_JOINED_GAP] = [300, 60, 60, 30];
const CHARTS = [
  { field: "tokens_per_second", title: "Tokens a second", format: (value) => number(Math.round(value)) },
  { field: "first_token_seconds", title: "Time to the first token", format: seconds },
  { field: "cached_share", title: "Cached share", format: (value) => `${Math.round(100 * value)}%`, top: 1 },
  { field: "queued", title: "Queue", format: number },
].map((chart) => ({ ...chart, element: find("#charts .tiles").appendChild(copyOf("#chart")) }));

function draw({ field, title, format, top, element }, all) {
  const points = all.filter((point) => point[field] !== null);
  const end = all.at(-1)?.time ?? 0;
  const span = Math.max(end - (all[0]?.time ?? 0), SHORTEST_SPAN);
  const highest = Math.max(0, ...points.map((point) => point[field]));
  const steps = points.map((point, n) => {
    const x = WIDTH * (1 - (end - point.time) / span);
    const y = HEIGHT * (1 - point[field] / (top ?? (highest || 1)));
    const isJoined = n && point.time - points[n - 1].time <= LONGEST_JOINED_GAP;
    return `${isJoined ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}h0`; // `h0` makes a lone point a dot
  });
  const latest = points.length ? format(points.at(-1)[field]) : "no data yet";
  element.querySelector("path").setAttribute("d", steps.join(""));
  element.querySelector("svg").ariaLabel = `${title}: ${latest}, and at most ${format(highest)}`;
  fill(element, { title, latest, top: format(top ?? highest), since: `${Math.round(span / 60)} min ago` });
}

export async function refreshCharts() {
  const { points } = await call("GET", "history");
  for (const chart of CHARTS) draw(chart, points);
}
