// The chat and its settings, which last for as long as the browser's tab.

import { keepTelling } from "../notices.js";
import { RELOADED } from "./reply.js";

// A turn has a question, perhaps an image, and a reply from each model that was asked.
export const chat = {
  asked: "", beside: "", system: "", limit: "", thinks: true, prompt: "", image: "", turns: [],
  ...JSON.parse(sessionStorage.getItem("chat")),
};

for (const reply of chat.turns.flatMap((turn) => turn.replies)) {
  if (!reply.hasEnded) Object.assign(reply, { hasEnded: true, status: RELOADED });
}

export function saveTheChat() {
  let problem = "";
  try {
    sessionStorage.setItem("chat", JSON.stringify(chat));
  } catch {
    problem = "This chat has grown too large for the browser to keep, so a reload would lose its latest turns.";
  }
  keepTelling("chat", [problem], "warning");
}

function questionOf({ question, image }) {
  const parts = [{ type: "image_url", image_url: { url: image } }, question && { type: "text", text: question }];
  return { role: "user", content: image ? parts.filter(Boolean) : question };
}

// Each model goes on from its own answers. One that joins later takes over those of its column.
export function messagesFor(model, column) {
  const earlier = chat.turns.slice(0, -1).flatMap((turn) => {
    const own = turn.replies.filter((each) => each.model === model);
    const reply = own[column] ?? own[0] ?? turn.replies[column] ?? turn.replies[0];
    return reply.answer ? [questionOf(turn), { role: "assistant", content: reply.answer }] : [];
  });
  const system = chat.system.trim() ? [{ role: "system", content: chat.system }] : [];
  return [...system, ...earlier, questionOf(chat.turns.at(-1))];
}

addEventListener("pagehide", saveTheChat);
