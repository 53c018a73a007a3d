// The page's views, each at an address such as #/requests?request=ID.

import { find } from "./dom.js";

const views = [...document.querySelectorAll("[data-view]")];
let current = null;

export function address() {
  const [name, query] = location.hash.replace(/^#\/?/, "").split("?");
  const isBarred = name === "playground" && document.body.dataset.role === "viewer";
  const isKnown = views.some((each) => each.dataset.view === name) && !isBarred;
  return { view: isKnown ? name : "overview", query: Object.fromEntries(new URLSearchParams(query)) };
}

export function linkTo(view, query = {}) {
  const given = String(new URLSearchParams(Object.entries(query).filter(([, value]) => value)));
  return `#/${view}${given && `?${given}`}`;
}

// It tells whether that is another view than before.
export function showTheView() {
  const { view } = address();
  if (view === current) return false;
  current = view;
  for (const each of views) each.hidden = each.dataset.view !== view;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === linkTo(view) ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Turnout`;
  }
  find("main").scrollTop = 0;
  find("main").focus({ preventScroll: true }); // The arrow keys then scroll it.
  return true;
}
