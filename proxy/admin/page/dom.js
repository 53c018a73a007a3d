// Putting values on the page. Every one goes in as text, never as markup.

export const find = (selector) => document.querySelector(selector);
export const copyOf = (template) => find(template).content.firstElementChild.cloneNode(true);
export const number = (value) => (value ?? 0).toLocaleString("en");
export const seconds = (value) => `${value.toFixed(value < 10 ? 2 : 0)} s`;
export const gib = (bytes) => `${(bytes / 2 ** 30).toFixed(1)} GiB`;
export const size = (bytes) => (bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : gib(bytes));
export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
export const joined = (parts, between = "\n") => parts.filter(Boolean).join(between);

export function moment(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

export function someOf(names, most = 3) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${number(rest)} more` : "");
}

export function make(tag, text = "") {
  return Object.assign(document.createElement(tag), { textContent: text });
}

// Unchanged text is left alone, so that it can be selected and is not read out again.
export function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

// Turnout's messages mark keys and commands with backticks.
export function setProse(element, text) {
  if (element.dataset.prose === text) return;
  element.dataset.prose = text;
  element.replaceChildren(...text.split(/`([^`\n]+)`/).map((part, n) => (n % 2 ? make("code", part) : part)).filter(Boolean));
}

export function notify(element, text) {
  setProse(element, text || "");
  element.hidden = !text;
}

export function fill(element, texts) {
  for (const slot of element.querySelectorAll("[data-show]")) {
    ("prose" in slot.dataset ? setProse : setText)(slot, String(texts[slot.dataset.show] ?? ""));
  }
}

export function childrenOf(parent, tag, count) {
  while (parent.children.length > count) parent.lastElementChild.remove();
  while (parent.children.length < count) parent.append(make(tag));
  return parent.children;
}

export function showLines(list, lines) {
  const items = childrenOf(list, "li", lines.length);
  lines.forEach((line, n) => setProse(items[n], line));
}

// A choice that is no longer on offer stays, and is marked. `data-blank` names the empty value.
export function offer(select, values, chosen = select.value) {
  const all = [...new Set(chosen ? [...values, chosen] : values)];
  const labels = all.map((value) => (value || select.dataset.blank) + (values.includes(value) ? "" : " (gone)"));
  if (JSON.stringify(labels) !== JSON.stringify([...select.options].map((each) => each.textContent))) {
    select.replaceChildren(...all.map((value, n) => new Option(labels[n], value)));
  }
  if (all.includes(chosen) && select.value !== chosen) select.value = chosen;
}

// A button that is hidden while it has the focus hands that to its neighbour.
export function showButton(button, label, { name = "", isShown = true, isBusy = false, action }) {
  if (!isShown && button === document.activeElement) {
    [...button.parentElement.querySelectorAll("button:not([hidden])")].find((each) => each !== button)?.focus();
  }
  setText(button, label);
  button.ariaLabel = name ? `${label} ${name}` : null;
  button.hidden = !isShown;
  button.ariaDisabled = isBusy;
  button.onclick = isBusy ? null : action;
}

// Items keep their elements between refreshes, so that keyboard focus stays where it is.
export function showItems(id, items, keyOf, describe) {
  const section = find(`#${id}`);
  const list = section.querySelector(".items");
  const columns = [...section.querySelectorAll("thead th")].map((head) => head.textContent);
  const keys = items.map((item, n) => String(keyOf(item, n)));
  const wanted = new Set(keys);
  const focused = document.activeElement;
  for (const element of [...list.children]) {
    if (!wanted.has(element.dataset.key)) element.remove();
  }
  const known = new Map([...list.children].map((element) => [element.dataset.key, element]));
  items.forEach((item, n) => {
    const element = known.get(keys[n]) ?? copyOf(`#${id}-item`);
    const texts = describe(item, element);
    Object.assign(element.dataset, { key: keys[n], state: texts.state ?? "" });
    columns.forEach((name, column) => (element.children[column].dataset.label = name));
    fill(element, texts);
    if (list.children[n] !== element) list.insertBefore(element, list.children[n] ?? null);
  });
  if (list.contains(focused) && document.activeElement !== focused) focused.focus({ preventScroll: true });
  (list.closest(".table") ?? list).hidden = !items.length;
  section.querySelector(":scope > .empty")?.toggleAttribute("hidden", items.length > 0);
}
