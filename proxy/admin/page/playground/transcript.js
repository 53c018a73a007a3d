// Drawing the chat. It follows a reply that is being written, until the reader scrolls up.

import { copy } from "../clipboard.js";
import { copyOf, find, setText } from "../dom.js";
import { linkTo } from "../views.js";
import { showMarkdown } from "./markdown.js";

const NEAR_THE_END = 24;
const LEAST_REST_MS = 40;
const RESTS_PER_DRAWING = 4; // A long reply is drawn less often, so that clicks still get through.
const box = find("#turns");
const jump = find("#to-the-end");
let isFollowing = true;
let lastTop = 0;

function keepUp() {
  if (isFollowing) box.scrollTop = box.scrollHeight;
  lastTop = box.scrollTop;
  jump.hidden = isFollowing;
}

export function toTheEnd() {
  isFollowing = true;
  keepUp();
}

function noteTheScrolling() {
  const below = box.scrollHeight - box.scrollTop - box.clientHeight;
  // A scroll up begins near the end too, so only a move down may take up following again.
  if (box.scrollTop > lastTop && below < NEAR_THE_END) isFollowing = true;
  else if (box.scrollTop < lastTop && below > 1) isFollowing = false;
  lastTop = box.scrollTop;
  jump.hidden = isFollowing;
}

function drawReply(reply, element, drawn) {
  const thought = element.querySelector("details");
  const isThinking = !reply.answer;
  noteTheScrolling();
  thought.hidden = !reply.thinking;
  // It folds once, when the answer begins, and is the reader's after that.
  if (isThinking !== drawn.isThinking) thought.open = drawn.isThinking = isThinking;
  setText(element.querySelector(".thinking"), reply.thinking.trim());
  if (reply.answer !== drawn.answer) showMarkdown(element.querySelector(".answer"), (drawn.answer = reply.answer));
  setText(element.querySelector("[role=status]"), reply.status);
  element.querySelector("small button").hidden = !(reply.hasEnded && reply.answer);
  element.dataset.state = reply.hasFailed ? "error" : reply.hasEnded ? "ended" : "running";
  keepUp();
}

// It returns the function to call whenever the reply has changed.
function addReply(reply, parent) {
  const element = parent.appendChild(copyOf("#reply"));
  const drawn = {};
  let [isDue, rest] = [false, LEAST_REST_MS];
  setText(element.querySelector("h3"), reply.model);
  element.querySelector("small a").href = linkTo("playground", { request: reply.id });
  element.querySelector("small button").onclick = ({ target }) => copy(reply.answer, target);
  drawReply(reply, element, drawn);
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      const began = performance.now();
      isDue = false;
      drawReply(reply, element, drawn);
      rest = Math.max(LEAST_REST_MS, RESTS_PER_DRAWING * (performance.now() - began));
    }, rest);
  };
}

export function addTurn(turn) {
  const element = box.appendChild(copyOf("#turn"));
  setText(element.querySelector(".question p"), turn.question);
  if (turn.image) Object.assign(element.querySelector("img"), { src: turn.image, hidden: false, onload: keepUp });
  return turn.replies.map((reply) => addReply(reply, element.querySelector(".replies")));
}

export function clearTranscript() {
  box.replaceChildren();
  toTheEnd();
}

box.onscroll = noteTheScrolling;
// The next token could otherwise undo a scroll before it has moved anything.
box.addEventListener("wheel", ({ deltaY }) => (isFollowing &&= deltaY >= 0 || !box.scrollTop), { passive: true });
jump.onclick = () => {
  toTheEnd();
  box.focus();
};
new ResizeObserver(keepUp).observe(box);
