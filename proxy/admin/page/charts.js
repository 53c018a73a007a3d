// Up to the last hour, as four lines.

import { call } from "./api.js";
import { copyOf, fill, find, number, seconds } from "./dom.js";

const [WIDTH, HEIGHT, SHORTEST_SPAN, LONGEST_JOINED_GAP] = [300, 60, 120, 30];
const percent = (value) => `${Math.round(100 * value)}%`;
const clock = (time) => new Date(1000 * time).toLocaleTimeString([], { timeStyle: "short" });
// Each has the least top of its scale, at which the middle is still a round figure.
const CHARTS = [
  { field: "tokens_per_second", title: "Tokens a second", least: 10, format: (value) => number(Math.round(value)) },
  { field: "first_token_seconds", title: "Time to the first token", least: 0.1, format: seconds, tick: (value) => `${number(value)} s` },
  { field: "cached_share", title: "Cached share of prompts", least: 1, format: percent },
  { field: "queued", title: "Waiting requests", least: 2, format: number },
].map((chart) => ({ ...chart, element: find("#charts .tiles").appendChild(copyOf("#chart")) }));

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * (1 - 1e-9));
}

function draw({ field, title, format, tick = format, least, element }, all) {
  const points = all.filter((point) => point[field] !== null);
  const end = all.at(-1)?.time ?? Date.now() / 1000;
  const span = Math.max(end - (all[0]?.time ?? end), SHORTEST_SPAN);
  const highest = Math.max(0, ...points.map((point) => point[field]));
  const top = roundedUp(Math.max(highest, least));
  const steps = points.map((point, n) => {
    const x = WIDTH * (1 - (end - point.time) / span);
    const y = HEIGHT * (1 - point[field] / top);
    const isJoined = n && point.time - points[n - 1].time <= LONGEST_JOINED_GAP;
    return `${isJoined ? "L" : "M"}${x.toFixed(1)} ${y.toFixed(1)}h0`; // `h0` makes a lone point a dot.
  });
  const latest = points.length ? format(points.at(-1)[field]) : "no data yet";
  element.querySelector(".line").setAttribute("d", steps.join(""));
  element.querySelector("svg").ariaLabel = `${title}: ${latest}, and at most ${format(highest)}`;
  fill(element, { title, latest, top: tick(top), middle: tick(top / 2), bottom: tick(0), since: clock(end - span), until: clock(end) });
}

export async function refreshCharts() {
  const { points } = await call("GET", "history");
  for (const chart of CHARTS) draw(chart, points);
}
