// Notices. Some tell of what has just happened, and others stand for as long as their cause.

import { find, notify, showItems } from "./dom.js";

const NEWS_MS = 8000;
const MOST_NEWS = 3;
const standing = new Map();
const dismissed = new Set(JSON.parse(sessionStorage.getItem("dismissed")));
let news = [];

const isBad = (notice) => notice.tone === "bad";

function show() {
  const all = [...standing.values()].flat();
  const shown = all.filter((each) => !dismissed.has(each.text));
  const hidden = all.length - shown.length;
  showItems("notices", [...shown.filter(isBad), ...news, ...shown.filter((each) => !isBad(each))], (each) => each.text, (notice, element) => {
    element.dataset.tone = notice.tone;
    element.querySelector("button").onclick = () => dismiss(notice);
    return notice;
  });
  notify(find("#show-notices"), hidden && `Show ${hidden} dismissed`);
  sessionStorage.setItem("dismissed", JSON.stringify([...dismissed]));
}

function dismiss(notice) {
  if (!news.includes(notice)) dismissed.add(notice.text);
  forget((each) => each === notice);
  (find("#notices button") ?? find("main")).focus({ preventScroll: true });
}

export function forget(isOutdated) {
  news = news.filter((each) => !isOutdated(each));
  show();
}

// The tone is "news", "warning" or "bad". Only plain news leaves by itself.
export function tell(text, tone) {
  const notice = { text, tone };
  news = [notice, ...news.filter((each) => each.text !== text)].slice(0, MOST_NEWS);
  show();
  find("#notices").scrollTop = 0;
  if (tone === "news") setTimeout(() => forget((each) => each === notice), NEWS_MS);
  return notice;
}

// What was dismissed is shown again if its cause ends and comes back.
export function keepTelling(topic, texts, tone) {
  const current = [...new Set(texts.filter(Boolean))];
  for (const { text } of standing.get(topic) ?? []) if (!current.includes(text)) dismissed.delete(text);
  const hasGrown = current.length > (standing.get(topic)?.length ?? 0);
  standing.set(topic, current.map((text) => ({ text, tone })));
  show();
  if (hasGrown) find("#notices").scrollTop = 0;
}

export function clearNotices() {
  standing.clear();
  forget(() => true);
}

find("#show-notices").onclick = () => {
  dismissed.clear();
  show();
  find("#notices button").focus();
};
