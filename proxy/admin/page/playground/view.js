// The playground's controls.

import { find, offer } from "../dom.js";
import { tell } from "../notices.js";
import { address, linkTo } from "../views.js";
import { chatModels, likeliestModel } from "../words.js";
import { chat, messagesFor, saveTheChat } from "./chat.js";
import { asDataUrl } from "./pictures.js";
import { getReply, newReply } from "./reply.js";
import { addTurn, clearTranscript, toTheEnd } from "./transcript.js";

const [form, prompt, attached] = ["#composer", "#prompt", "#attached"].map(find);
const hasAKeyboard = matchMedia("(pointer: fine)").matches || !matchMedia("(pointer: coarse)").matches;
let stopper = null;

export function offerModels(status) {
  const { model } = address().query;
  const names = chatModels(status);
  if (model) history.replaceState(null, "", linkTo("playground"));
  // A model that is away for a moment stays chosen, so that no other answers in its place.
  chat.asked = model || chat.asked || likeliestModel(status);
  offer(find("#asked"), names, chat.asked);
  offer(find("#beside"), ["", ...names], chat.beside);
  find("#no-chat-model").hidden = names.length > 0;
  showControls();
}

export function enterPlayground() {
  toTheEnd();
  if (hasAKeyboard) prompt.focus();
}

function showControls() {
  find("#send").disabled = Boolean(stopper) || !chat.asked;
  find("#stop").disabled = !stopper;
  attached.hidden = !chat.image;
  if (!chat.image) attached.firstElementChild.removeAttribute("src");
  else if (attached.firstElementChild.src !== chat.image) attached.firstElementChild.src = chat.image;
  const changes = [chat.system.trim(), chat.limit, !chat.thinks].filter(Boolean).length;
  find("#show-options").textContent = changes ? `Options (${changes} set)` : "Options";
}

function setDraft(question, image) {
  prompt.value = chat.prompt = question;
  chat.image = image;
}

function showOptions(areShown) {
  find("#options").hidden = !areShown;
  find("#show-options").ariaExpanded = areShown;
}

async function send() {
  const turn = { question: chat.prompt, image: chat.image, replies: [chat.asked, chat.beside].filter(Boolean).map(newReply) };
  chat.turns.push(turn);
  setDraft("", "");
  stopper = new AbortController();
  if (document.activeElement === find("#send")) (hasAKeyboard ? prompt : find("#turns")).focus();
  showControls();
  const redraws = addTurn(turn);
  toTheEnd();
  await Promise.all(turn.replies.map((reply, column) => {
    const question = { messages: messagesFor(reply.model, column), limit: Number(chat.limit), thinks: chat.thinks };
    return getReply(reply, question, stopper.signal, redraws[column]);
  }));
  // A question that got no answer is offered again.
  const isUnanswered = chat.turns.includes(turn) && !turn.replies.some((reply) => reply.answer);
  if (isUnanswered && !chat.prompt && !chat.image) setDraft(turn.question, turn.image);
  if (document.activeElement === find("#stop")) prompt.focus();
  stopper = null;
  showControls();
  saveTheChat();
}

async function attach(file) {
  try {
    chat.image = await asDataUrl(file);
  } catch {
    tell(`${file.name} is not an image that this browser can read. Save it as PNG or JPEG.`, "bad");
  }
  showControls();
}

for (const field of ["asked", "beside", "system", "limit", "thinks", "prompt"]) {
  const control = find(`#${field}`);
  const property = control.type === "checkbox" ? "checked" : "value";
  control[property] = chat[field];
  control.oninput = () => {
    chat[field] = control[property];
    showControls();
  };
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (!stopper && chat.asked && (chat.prompt.trim() || chat.image)) send();
};
prompt.onkeydown = (event) => {
  const sends = event.ctrlKey || event.metaKey || (hasAKeyboard && !event.shiftKey);
  if (event.key !== "Enter" || !sends || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
prompt.onpaste = (event) => {
  const [file] = event.clipboardData.files;
  if (file && !event.clipboardData.getData("text")) attach(file);
};
if (hasAKeyboard) prompt.placeholder = "Ask something. Enter sends it, and Shift+Enter begins a new line.";
find("#limit").oninvalid = () => showOptions(true);
find("#show-options").onclick = () => showOptions(find("#options").hidden);
find("#attach").onclick = () => find("#picture").click();
find("#picture").onchange = async ({ target }) => {
  if (target.files.length) await attach(target.files[0]);
  target.value = "";
};
attached.lastElementChild.onclick = () => {
  chat.image = "";
  showControls();
  prompt.focus();
};
find("#stop").onclick = () => stopper?.abort();
find("#clear").onclick = () => {
  stopper?.abort();
  chat.turns = [];
  clearTranscript();
  saveTheChat();
};

chat.turns.forEach(addTurn);
