// What to give a client, and each agent's settings.

import { call } from "./api.js";
import "./clipboard.js";
import { fill, find, number, offer, showItems } from "./dom.js";
import { chatModels, likeliestModel } from "./words.js";

const root = new URL(".", location).href.replace(/\/$/, "");
const isLocal = /^(localhost|127\..*|\[::1\])$/.test(location.hostname);
const select = find("#agent-model");

export function showConnect(status) {
  fill(find("#urls"), {
    root,
    openai: `${root}/v1`,
    key: status.needs_a_key
      ? "Each client needs a key of its own, which `turnout key add NAME` makes. The key that opens this page does not work for clients."
      : "No key is needed. If a client insists on one, give it any text.",
    reach: isLocal ? `This address works only on this machine. Others need its name in place of that, and \`listen: 0.0.0.0:${location.port || 80}\` in the config file.` : "",
  });
  const names = chatModels(status);
  const before = select.value;
  offer(select, names, names.includes(before) ? before : likeliestModel(status));
  select.parentElement.hidden = !names.length;
  if (select.value !== before) refreshAgents().catch(() => {});
}

export async function refreshAgents() {
  const model = select.value;
  const { agents, window } = model ? await call("GET", "agents", { model, base: root }) : { agents: [] };
  if (model !== select.value) return;
  showItems("agents", agents, (agent) => agent.name, (agent) => ({
    ...agent,
    warning: window && window < agent.least_window
      ? `This model's window of ${number(window)} tokens is too short. ${agent.title} needs at least ${number(agent.least_window)}.`
      : "",
  }));
}

select.onchange = () => refreshAgents().catch(() => {}); // The status tells of a Turnout that does not answer.
