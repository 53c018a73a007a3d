// Asks for the key, and keeps every part of the page fresh.

import { SILENT, call } from "./api.js";
import { showBackends } from "./backends.js";
import { showCards } from "./cards.js";
import { refreshCharts } from "./charts.js";
import { find, joined, notify, number, setText, showLines } from "./dom.js";
import { refreshLog } from "./log.js";
import { offerModels } from "./playground.js";
import { offerFilters, refreshRequests } from "./requests.js";
import { forgetOutdatedRefusal } from "./steering.js";
import { refreshRequest } from "./timeline.js";
import { refreshUsage } from "./usage.js";

const [content, login, connection] = ["#content", "#login", "#connection"].map(find);

// A link may carry the key, which must not stay in the address bar or the history.
function takeTheKeyFromTheLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  sessionStorage.setItem("key", key);
  history.replaceState(null, "", location.pathname + location.search);
  isRefused = false;
}

let isRefused = false; // so that a wrong key is not tried, and logged, every second

function show(status) {
  const total = (key) => status.backends.reduce((sum, backend) => sum + backend[key], 0);
  const up = status.backends.filter((backend) => backend.state === "up" && !backend.trouble).length;
  setText(find("#summary"), joined([
    `${up} of ${status.backends.length} backends up`,
    `${number(Math.round(total("tokens_per_second")))} tokens a second`,
    `${total("in_flight")} running`,
    `${status.queued} queued`,
    status.cluster?.connected && `one of ${status.cluster.replicas} replicas`,
  ], " · "));
  document.body.dataset.role = status.role;
  showLines(find("#problems ul"), status.config.problems);
  showLines(find("#warnings"), status.warnings);
  find("#problems").hidden = !status.config.problems.length;
  find("#warnings").hidden = !status.warnings.length;
  for (const part of [showCards, showBackends, offerFilters, offerModels, forgetOutdatedRefusal]) part(status);
}

function askForTheKey() {
  notify(connection, sessionStorage.getItem("key") && "That is not the admin key.");
  sessionStorage.removeItem("key");
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  isRefused = content.hidden = find("nav").hidden = true;
  login.hidden = false;
  find("#key").focus();
}

// While it waits for a key it still watches for a restart, after which none may be needed.
async function watchForARestart() {
  if (await fetch("health", { cache: "no-store" }).then((response) => response.ok, () => false)) return;
  isRefused = false;
  notify(connection, SILENT);
}

async function refresh() {
  if (isRefused) return watchForARestart();
  const key = sessionStorage.getItem("key");
  try {
    show(await call("GET", "status"));
    content.hidden = find("nav").hidden = false;
    content.classList.remove("stale");
    login.hidden = true;
    notify(connection, "");
  } catch (error) {
    if (key !== sessionStorage.getItem("key")) return; // another was typed meanwhile
    content.classList.add("stale");
    if (error.status === 401) askForTheKey();
    else notify(connection, error.message);
  }
}

async function every(seconds, work, isDue = () => !content.hidden) {
  for (;;) {
    const runs = !document.hidden && isDue();
    if (runs) await work().catch(() => {}); // the status tells of a Turnout that does not answer
    await new Promise((resolve) => setTimeout(resolve, runs ? seconds * 1000 : 100));
  }
}

login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value.trim());
  find("#key").value = "";
  isRefused = false;
  refresh();
};
document.addEventListener("steered", refresh);
addEventListener("hashchange", takeTheKeyFromTheLink);
takeTheKeyFromTheLink();

every(1, refresh, () => true);
for (const work of [refreshRequests, refreshRequest, refreshLog]) every(1, work);
every(5, refreshCharts);
every(10, refreshUsage);
