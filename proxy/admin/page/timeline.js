// One request: where its time went, what was done to it, and its bodies.

import { call } from "./api.js";
import { copy } from "./clipboard.js";
import { find, joined, make, moment, notify, seconds, setText, showItems, showLines } from "./dom.js";
import { address, linkTo } from "./views.js";
import { OUTCOMES } from "./words.js";

const dialog = find("#request");
const notice = dialog.querySelector(".notice");
let shown = null;

// The address says which request is open, so it can be sent to someone, and Back closes it.
export function followTheAddress() {
  const { request: name, began } = address().query;
  if (!name) return dialog.close();
  if (dialog.open && shown.name === name) return;
  shown = { name, began, hasEnded: false, refusal: "" };
  setText(find("#request-title"), `Request ${name}`);
  forget();
  notice.hidden = true;
  if (!dialog.open) dialog.showModal();
  refreshRequest();
}

function forget() {
  for (const part of dialog.querySelectorAll("#request-about, ol, #notes, #bodies")) part.replaceChildren();
  notify(find("#no-bodies"), "");
  find("#cancel").hidden = true;
}

dialog.onclose = () => {
  if (!dialog.open && !find("#content").hidden) history.replaceState(null, "", linkTo(address().view));
};

function describeSpan(span, element, total) {
  const block = element.querySelector(".bar div");
  block.dataset.look = span.kind;
  block.style.marginLeft = `${Math.min((100 * span.began) / total, 99.5)}%`;
  block.style.width = `${Math.max((100 * (span.ended - span.began)) / total, 0.5)}%`;
  return { text: span.text, took: seconds(span.ended - span.began) };
}

function fold(title) {
  const element = make("details");
  element.dataset.title = title;
  element.append(make("summary", title), Object.assign(make("pre"), { tabIndex: 0 }));
  return element;
}

function copyButton(command) {
  const button = make("button", "Copy as curl");
  button.onclick = () => copy(command, button);
  return button;
}

function showBodies(capture) {
  const box = find("#bodies");
  const why = "Its bodies are not here. The admin can see them while capture is on in the config, until a restart or newer ones need room.";
  notify(find("#no-bodies"), capture ? !capture.curl && "Its body is too large or is not text, so it cannot be copied as curl." : why);
  if (!capture) return box.replaceChildren();
  if (capture.curl && !box.querySelector("button")) box.prepend(copyButton(capture.curl));
  const parts = [
    ["As curl", capture.curl],
    ["From the client", capture.request],
    ...capture.attempts.flatMap(({ number, path, sent, received }) => [
      [`Attempt ${number}: sent to ${path}`, sent],
      [`Attempt ${number}: from the backend`, received],
    ]),
    ["To the client", capture.reply],
  ];
  let next = null; // from the end, so that a new attempt goes in before the reply
  for (const [title, text] of parts.filter(([, text]) => text !== null).reverse()) {
    const known = [...box.children].find((each) => each.dataset.title === title);
    next = known ?? box.insertBefore(fold(title), next);
    setText(next.lastElementChild, text || "(nothing)");
  }
}

export async function refreshRequest() {
  if (!dialog.open || shown.hasEnded) return;
  const mine = shown;
  const query = { name: mine.name, began: mine.began, base: new URL(".", location).href };
  const request = await call("GET", "requests/-", query).catch((failure) => ({ failure }));
  if (mine !== shown || mine.hasEnded) return;
  mine.hasEnded = request.failure ? request.failure.status === 404 : request.ended !== null;
  notify(notice, request.failure?.message ?? (!mine.hasEnded && mine.refusal));
  if (request.failure) return forget(); // Nobody knows now whether it still runs.
  mine.began = request.began;
  find("#cancel").hidden = mine.hasEnded;
  setText(find("#request-about"), joined([
    request.waiting ? OUTCOMES.waiting : OUTCOMES[request.outcome], request.client, request.user, request.asked_for, request.path,
    moment(new Date(1000 * (request.began ?? request.ended))), seconds(request.seconds),
  ], " · "));
  showItems("request", request.timeline, (span, n) => n, (span, row) => describeSpan(span, row, request.seconds || 1));
  showLines(find("#notes"), request.notes);
  showBodies(request.capture);
}

find("#cancel").onclick = async () => {
  const mine = shown;
  await call("POST", "requests/-/cancel", { name: mine.name, began: mine.began }).catch((error) => (mine.refusal = error.message));
  dialog.querySelector("[autofocus]").focus();
  refreshRequest();
};
