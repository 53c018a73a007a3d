// A model's Markdown as elements. Its HTML stays text, and it can make the browser fetch nothing.

import "../clipboard.js";
import highlighter from "../vendor/highlight.min.js";
import markdownIt from "../vendor/markdown-it.min.js";

const LONGEST_HIGHLIGHTED = 20000;
const markdown = markdownIt({ html: false, breaks: true, linkify: true });
const { rules } = markdown.renderer;
const { escapeHtml } = markdown.utils;

// Markdown would take the backslashes and underscores out of a formula, so it is shown as written.
const FORMULA = /\\\([^]{1,2000}?\\\)|\\\[[^]{1,2000}?\\\]|\$\$[^]{1,2000}?\$\$|\$(?=[^$\n]{0,200}[\\^_])[^\s$][^$\n]{0,400}(?<!\s)\$(?!\d)/y;
markdown.inline.ruler.before("escape", "formula", (state, isSilent) => {
  FORMULA.lastIndex = state.pos;
  const [formula] = FORMULA.exec(state.src) ?? [];
  if (!formula || state.pos + formula.length > state.posMax) return false;
  if (!isSilent) state.push("code_inline", "code", 0).content = formula;
  state.pos += formula.length;
  return true;
});

markdown.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // A file's name is no address.
markdown.validateLink = (url) => /^(https?|mailto):/i.test(url);

const linkTo = (url) => `<a href="${escapeHtml(url)}" title="${escapeHtml(url)}" target="_blank" rel="noreferrer">`;
rules.link_open = (tokens, n) => linkTo(tokens[n].attrGet("href"));
rules.image = (tokens, n) => `${linkTo(tokens[n].attrGet("src"))}${escapeHtml(tokens[n].content || "image")}</a>`;

rules.fence = rules.code_block = (tokens, n) => {
  const code = tokens[n].content.replace(/\n$/, "");
  const [language] = tokens[n].info.trim().split(/\s/);
  const isKnown = code.length <= LONGEST_HIGHLIGHTED && highlighter.getLanguage(language);
  const html = isKnown ? highlighter.highlight(code, { language }).value : escapeHtml(code);
  return `<div class="code"><button class="copy" type="button">Copy</button><pre tabindex="0" dir="ltr"><code>${html}</code></pre></div>`;
};

// The page's policy allows no inline style.
rules.th_open = rules.td_open = (tokens, n) => {
  const side = tokens[n].attrGet("style")?.split(":")[1];
  return `<${tokens[n].tag}${side ? ` class="${side}"` : ""}>`;
};

// Blocks that have not changed stay, and so does a selection in them.
export function showMarkdown(element, text) {
  const fresh = Object.assign(document.createElement("template"), { innerHTML: markdown.render(text) });
  const blocks = [...fresh.content.children];
  blocks.forEach((block, n) => {
    const old = element.children[n];
    if (!old) element.append(block);
    else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (element.children.length > blocks.length) element.lastElementChild.remove();
}
