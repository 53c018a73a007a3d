// Shows /admin/status. Every value goes in as text, never as markup.

const REFRESH_MS = 1000;
const PATIENCE_MS = 10000;
const RESCUES = {
  follow_up: "only reasoning: asked for the answer",
  promote: "only reasoning: made it the answer",
  tool_call: "freed a tool call from the reasoning",
  keep: "only reasoning: left empty",
};

const find = (selector) => document.querySelector(selector);
const number = (value) => (value ?? 0).toLocaleString("en");
const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
const joined = (parts, between = "\n") => parts.filter(Boolean).join(between);
const reasons = (byBackend, prefix = "") =>
  Object.entries(byBackend).map(([name, why]) => `${prefix}${name}: ${why}`);

// Unchanged text is left alone, so that it can be selected and is not read out again.
function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

function notify(selector, text) {
  setText(find(selector), text);
  find(selector).hidden = !text;
}

function showLines(box, list, lines) {
  box.hidden = !lines.length;
  while (list.children.length > lines.length) list.lastChild.remove();
  lines.forEach((line, n) =>
    setText(list.children[n] ?? list.appendChild(document.createElement("li")), line));
}

// Items keep their elements between refreshes, so that keyboard focus stays where it is.
function showItems(id, items, keyOf, describe) {
  const section = find(`#${id}`);
  const list = section.querySelector("tbody, ul");
  const columns = [...section.querySelectorAll("thead th")].map((head) => head.textContent);
  const keys = items.map((item, n) => String(keyOf(item, n)));
  for (const element of [...list.children]) {
    if (!keys.includes(element.dataset.key)) element.remove();
  }
  const known = new Map([...list.children].map((element) => [element.dataset.key, element]));
  items.forEach((item, n) => {
    const element = known.get(keys[n]) ?? find(`#${id}-item`).content.firstElementChild.cloneNode(true);
    const texts = describe(item, element);
    Object.assign(element.dataset, { key: keys[n], state: texts.state ?? "" });
    columns.forEach((name, column) => (element.children[column].dataset.label = name));
    for (const slot of element.querySelectorAll("[data-show]")) setText(slot, texts[slot.dataset.show] ?? "");
    if (list.children[n] !== element) list.insertBefore(element, list.children[n] ?? null);
  });
  (list.closest("table") ?? list).hidden = !items.length;
  section.querySelector(".empty").hidden = items.length > 0;
}

function describeCard(card, element) {
  const name = card.name ?? card.product ?? card.vendor;
  const isRead = card.free_bytes !== null && card.total_bytes;
  const used = isRead ? Math.round(100 * (1 - card.free_bytes / card.total_bytes)) : 0;
  const bar = element.querySelector(".bar");
  bar.hidden = !isRead;
  bar.ariaLabel = `Memory in use on ${name}`;
  bar.ariaValueNow = used;
  bar.firstChild.style.width = `${used}%`;
  return {
    name,
    free: isRead ? `${gib(card.free_bytes)} free of ${gib(card.total_bytes)}` : "free memory unknown",
    about: joined([card.name && card.product, card.uuid ?? card.pci, card.unified && "unified memory", !card.enabled && "disabled"], " · "),
    holders: joined(card.holders.map((h) => `${h.name} (pid ${h.pid})${h.bytes ? `: ${gib(h.bytes)}` : ""}`)),
  };
}

function describeBackend(backend, element, status) {
  const toggle = element.querySelector("button");
  toggle.ariaLabel = `${backend.name} enabled`;
  toggle.ariaChecked = backend.enabled;
  toggle.disabled = status.role === "viewer";
  toggle.onclick = () => setEnabled(backend.entry, !backend.enabled);
  return {
    ...backend,
    about: joined([backend.engine, backend.url, ...backend.gpus], " · "),
    models: joined(status.models.filter((m) => m.backends.includes(backend.name)).map((m) => m.name), ", "),
    slots: backend.slots ? `${backend.in_flight} of ${backend.slots}` : backend.in_flight,
    speed: number(backend.tokens_per_second),
  };
}

function describeWaiter(waiter) {
  return { ...waiter, waited: `${Math.round(waiter.seconds)} s`, why: joined(reasons(waiter.reasons)) };
}

function describeRequest(request) {
  const others = request.status === 503 ? [] : reasons(request.passed_over, "skipped "); // a 503 lists them itself
  const wasSent = request.backend !== "none";
  return {
    ...request,
    ended: new Date(request.ended * 1000).toLocaleTimeString(),
    took: joined([`took ${request.seconds.toFixed(1)} s`, request.queued && `queued ${request.queued.toFixed(1)} s`]),
    state: request.outcome,
    tokens: wasSent ? `${number(request.prompt_tokens)} in\n${number(request.completion_tokens)} out` : "",
    backend: wasSent ? request.backend : "nowhere",
    why: joined([...others, wasSent && !others.length && "its only backend", request.retried && `retried after ${request.retried}`]),
    changed: joined([
      RESCUES[request.empty_reply],
      request.clamped_to && `output limit lowered to ${number(request.clamped_to)}`,
      request.omitted && `left out: ${request.omitted}`,
      request.dropped_messages && `dropped ${number(request.dropped_messages)} old messages`,
    ]),
  };
}

function show(status) {
  const total = (key) => status.backends.reduce((sum, backend) => sum + backend[key], 0);
  const up = status.backends.filter((backend) => backend.state === "up").length;
  setText(find("#summary"), joined([
    `${up} of ${status.backends.length} backends up`,
    `${number(Math.round(total("tokens_per_second")))} tokens a second`,
    `${total("in_flight")} running`,
    `${status.queued} queued`,
  ], " · "));
  showLines(find("#problems"), find("#problems ul"), status.config.problems);
  showLines(find("#warnings"), find("#warnings"), status.warnings);
  showItems("cards", status.gpus, (card, n) => n, describeCard);
  showItems("backends", status.backends, (b) => b.name, (b, row) => describeBackend(b, row, status));
  showItems("queue", status.queue, (waiter, n) => n, describeWaiter);
  showItems("recent", status.recent, (request) => `${request.ended} ${request.id}`, describeRequest);
}

async function call(method, path) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const signal = AbortSignal.timeout(PATIENCE_MS);
  let response, body;
  try {
    response = await fetch(`admin/${path}`, { method, headers, signal, cache: "no-store" });
    body = await response.json();
  } catch {
    throw new Error("Turnout does not answer.");
  }
  if (response.ok) return body;
  throw Object.assign(new Error(body.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

async function setEnabled(name, enabled) {
  try {
    await call("POST", `backends/${encodeURIComponent(name)}/${enabled ? "enable" : "disable"}`);
    notify("#refusal", "");
  } catch (error) {
    notify("#refusal", error.message);
  }
  await refresh();
}

async function refresh() {
  try {
    show(await call("GET", "status"));
    find("#content").hidden = false;
    find("#content").classList.remove("stale");
    find("#login").hidden = true;
    notify("#connection", "");
  } catch (error) {
    find("#content").classList.add("stale");
    if (error.status !== 401) return notify("#connection", error.message);
    notify("#connection", sessionStorage.getItem("key") ? "That is not the admin key, or the viewer's." : "");
    find("#content").hidden = true;
    find("#login").hidden = false;
    find("#key").focus();
  }
}

find("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", find("#key").value.trim());
  find("#key").value = "";
  refresh();
};

for (;;) {
  if (!document.hidden && find("#login").hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
}
