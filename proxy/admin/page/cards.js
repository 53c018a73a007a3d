// Each card as a picture of its memory.

import { childrenOf, gib, joined, moment, setText, showItems } from "./dom.js";
import { profileNote, steer } from "./steering.js";

const COLOURS = 5;

function partsOf(card) {
  const reserve = Math.min(card.reserve_bytes, card.free_bytes);
  const parts = card.portions.map((each, n) => ({ ...each, look: each.kind === "backend" ? n % COLOURS : "other" }));
  parts.push({ name: "free", bytes: card.free_bytes - reserve, look: "free" });
  return reserve ? [...parts, { name: "reserve", bytes: reserve, look: "reserve" }] : parts;
}

function drawMemory(card, element, name) {
  const bar = element.querySelector(".bar");
  const parts = card.free_bytes !== null && card.total_bytes ? partsOf(card) : [];
  const blocks = childrenOf(bar, "div", parts.length);
  const labels = childrenOf(element.querySelector(".legend"), "li", parts.length);
  parts.forEach((part, n) => {
    blocks[n].style.width = `${(100 * part.bytes) / card.total_bytes}%`;
    blocks[n].dataset.look = labels[n].dataset.look = part.look;
    setText(labels[n], (blocks[n].title = `${part.name}: ${part.is_estimate ? "about " : ""}${gib(part.bytes)}`));
  });
  bar.hidden = !parts.length;
  bar.ariaLabel = `Memory in use on ${name}`;
  bar.ariaValueNow = parts.length && Math.round(100 * (1 - card.free_bytes / card.total_bytes));
  return parts.length ? `${gib(card.free_bytes)} free of ${gib(card.total_bytes)}` : "free memory unknown";
}

function describe(card, element, status) {
  const name = card.name ?? card.product ?? card.vendor;
  const [button, duration] = [element.querySelector("button"), element.querySelector("select")];
  const address = card.name ?? card.pci ?? card.uuid;
  setText(button, card.enabled ? "Take back" : "Give to Turnout");
  button.ariaLabel = `${button.textContent}: ${name}`;
  button.onclick = () => steer(button, `gpus/-/${card.enabled ? "disable" : "enable"}`, { name: address, for: duration.value });
  duration.ariaLabel = `How long to take ${name} back`;
  // Each machine owns its cards, and a card is switched in the config file.
  button.hidden = Boolean(card.machine) || !status.config.path;
  duration.hidden = !card.enabled || button.hidden;
  const until = card.disabled_until && ` until ${moment(new Date(card.disabled_until))}`;
  return {
    name,
    free: drawMemory(card, element, name),
    about: joined([card.name && card.product, card.uuid ?? card.pci, card.unified && "unified memory"], " · "),
    absence: card.enabled ? "" : joined([`taken back${until ?? ""}`, card.backends?.length && `still in use by ${card.backends.join(", ")}`], ", "),
    profile: profileNote(card, status),
  };
}

export function showCards(status) {
  showItems("cards", status.gpus, (card, n) => n, (card, element) => describe(card, element, status));
}
