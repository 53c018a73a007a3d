// Asks for the key, and keeps the view that is open fresh.

import { SILENT, call } from "./api.js";
import { showBackends } from "./backends.js";
import { showCards } from "./cards.js";
import { refreshCharts } from "./charts.js";
import { refreshAgents, showConnect } from "./connect.js";
import { find, joined, pause } from "./dom.js";
import { announceEndedJobs } from "./jobs.js";
import { refreshLog } from "./log.js";
import { refreshProbes, showModels } from "./models.js";
import { clearNotices, keepTelling } from "./notices.js";
import { showOverview } from "./overview.js";
import { enterPlayground, offerModels } from "./playground/view.js";
import { doubtRunningRequests, offerFilters, refreshRequests } from "./requests.js";
import { afterSteering, forgetOutdatedRefusal } from "./steering.js";
import { followTheAddress, refreshRequest } from "./timeline.js";
import { refreshUsage } from "./usage.js";
import { address, showTheView } from "./views.js";

// Each view has parts that show the status, and others that ask for more every so many seconds.
const VIEWS = {
  overview: { parts: [showOverview, showCards, showBackends], more: refreshCharts, every: 5 },
  models: { parts: [showModels], more: refreshProbes, every: 1 },
  playground: { parts: [offerModels], enter: enterPlayground },
  requests: { parts: [offerFilters], more: refreshRequests, every: 1 },
  usage: { parts: [], more: refreshUsage, every: 5 },
  connect: { parts: [showConnect], more: refreshAgents, every: 5 },
};
const [content, login] = ["#content", "#login"].map(find);
const tellOfTheConnection = (text) => keepTelling("connection", [text], "bad");
const quietly = (work) => work?.().catch(() => {}); // The status tells of a Turnout that does not answer.
let status = null;
let asked = 0; // An answer that a later one has overtaken is dropped.
let shown = 0;
let isRefused = false; // A wrong key is then not tried, and logged, every second.
let moreIsDueAt = 0;

function showCurrentView() {
  const isNew = showTheView();
  const view = VIEWS[address().view];
  for (const part of view.parts) part(status);
  if (!isNew) return;
  moreIsDueAt = 0;
  for (const dialog of document.querySelectorAll("#log, #findings")) dialog.close();
  view.enter?.();
}

function show() {
  const wasHidden = content.hidden;
  const { problems } = status.config;
  document.body.dataset.role = status.role;
  content.hidden = find("nav").hidden = false;
  content.classList.remove("stale");
  login.hidden = true;
  find("#sign-out").hidden = !sessionStorage.getItem("key");
  tellOfTheConnection("");
  keepTelling("config", [problems.length && joined(["The saved config was not applied, so the previous one keeps serving.", ...problems])], "bad");
  keepTelling("warnings", status.warnings, "warning");
  forgetOutdatedRefusal(status);
  announceEndedJobs(status);
  if (wasHidden) find("main").focus();
  showCurrentView();
  if (wasHidden) followTheAddress();
}

function askForTheKey() {
  const why = content.hidden ? "That is not the admin key." : "The key has been changed, so sign in again.";
  clearNotices();
  tellOfTheConnection(sessionStorage.getItem("key") && why);
  sessionStorage.removeItem("key");
  isRefused = content.hidden = find("nav").hidden = find("#sign-out").hidden = true;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  login.hidden = false;
  find("#key").focus();
}

// While it waits for a key it still watches for a restart, after which none may be needed.
async function watchForARestart() {
  if (await fetch("health", { cache: "no-store" }).then((response) => response.ok, () => false)) return;
  isRefused = false;
  tellOfTheConnection(SILENT);
}

async function refresh() {
  if (isRefused) return watchForARestart();
  const [key, turn] = [sessionStorage.getItem("key"), ++asked];
  const answer = await call("GET", "status").catch((failure) => ({ failure }));
  if (key !== sessionStorage.getItem("key") || turn < shown) return;
  shown = turn;
  if (!answer.failure) {
    status = answer;
    return show();
  }
  content.classList.add("stale");
  doubtRunningRequests();
  if (answer.failure.status === 401) askForTheKey();
  else tellOfTheConnection(answer.failure.message);
}

async function refreshTheRest() {
  if (content.hidden || Date.now() < moreIsDueAt) return;
  const { more, every = 1 } = VIEWS[address().view];
  moreIsDueAt = Date.now() + 1000 * every;
  await quietly(more);
}

async function repeat(ms, work) {
  for (;;) {
    if (!document.hidden) await work().catch(reportError);
    await pause(document.hidden ? 100 : ms);
  }
}

// A link may carry the key, which must not stay in the address bar or the history.
function takeTheKeyFromTheLink() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (!key) return;
  sessionStorage.setItem("key", key);
  history.replaceState(null, "", location.pathname + location.search);
  isRefused = false;
}

login.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value.trim());
  find("#key").value = "";
  isRefused = false;
  refresh();
};
// Loading the page again leaves nothing of what the key had opened.
find("#sign-out").onclick = () => {
  addEventListener("pagehide", () => sessionStorage.clear());
  sessionStorage.clear();
  location.reload();
};
addEventListener("hashchange", () => {
  takeTheKeyFromTheLink();
  if (content.hidden) return;
  showCurrentView();
  followTheAddress();
});
takeTheKeyFromTheLink();
afterSteering(refresh);

repeat(1000, refresh);
repeat(100, refreshTheRest);
for (const work of [refreshRequest, refreshLog]) repeat(1000, work);
