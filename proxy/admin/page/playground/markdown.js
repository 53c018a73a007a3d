// A model's Markdown as elements. Its HTML stays text, and it can make the browser fetch nothing.

import "../clipboard.js";
import highlighter from "../vendor/highlight.min.js";
import markdownIt from "../vendor/markdown-it.min.js";

const LONGEST_HIGHLIGHTED = 20000;
const markdown = markdownIt({ html: false, breaks: true });
const { rules } = markdown.renderer;
const { escapeHtml } = markdown.utils;

// An image becomes a link to it.
markdown.disable("image");
markdown.validateLink = (url) => /^(https?|mailto):/i.test(url);

rules.link_open = (tokens, n) => {
  const url = escapeHtml(tokens[n].attrGet("href"));
  return `<a href="${url}" title="${url}" target="_blank" rel="noreferrer">`;
};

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
