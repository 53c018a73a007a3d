// Copying text, and saying so on the button.

import { make, setText } from "./dom.js";

const SHOWN_MS = 2000;

// Over plain HTTP from another machine, there is only the older way.
function copyBySelecting(text, button) {
  const area = Object.assign(make("textarea"), { value: text, className: "unseen" });
  button.after(area);
  area.select();
  const hasWorked = document.execCommand("copy");
  area.remove();
  button.focus();
  return hasWorked;
}

export async function copy(text, button) {
  const hasWorked = await (navigator.clipboard?.writeText(text) ?? Promise.reject()).then(
    () => true,
    () => copyBySelecting(text, button),
  );
  const label = (button.dataset.label ??= button.textContent);
  setText(button, hasWorked ? "Copied" : "Not copied");
  setTimeout(() => setText(button, label), SHOWN_MS);
}

document.addEventListener("click", ({ target }) => {
  if (target.matches(".code > .copy")) copy(target.nextElementSibling.textContent, target);
});
