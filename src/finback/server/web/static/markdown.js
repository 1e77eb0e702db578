// Shows a growing text as the server renders it, in time linear in its length.
//
//   0 ......... #settled ......... #rendered ......... #text.length
//     never sent again    the tail           shown plain, at once

import { render } from "./api.js";
import { $, copyOnClick, fromTemplate, sleep } from "./dom.js";

const WINDOW = 32_000; // characters per request, within the server's limit
const PAUSE_MS = 150;
const PAUSE_AFTER_FAILURE_MS = 3000;
const SHORT_TAIL = 1000;
const HOLDS_TEXT = "p, ul, ol, li, li > div, blockquote, figure, pre, pre > code";

// The page's CSP lets only this policy turn a string into HTML. Only /render's output comes here.
const rules = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("rendered", rules) ?? rules;

export class MarkdownView {
  #root;
  #text = "";
  #whole = false;
  #settled = 0;
  #rendered = 0;
  #tail = [];
  #plain = Object.assign(document.createElement("span"), { className: "plain" });
  #busy = false;

  constructor(root) {
    this.#root = root;
    root.replaceChildren(this.#plain);
  }

  /** Shows `text`, which must extend the last call's text. `whole` means that it is complete. */
  update(text, whole) {
    if (text.length > this.#text.length) this.#plain.append(text.slice(this.#text.length));
    this.#text = text;
    this.#whole = whole;
    if (!this.#busy) this.#catchUp();
  }

  get #due() {
    const fresh = this.#text.length - this.#rendered;
    const tail = this.#rendered - this.#settled;
    // A long block that has not ended is sent again only when it has grown by a quarter.
    return fresh > 0 && (this.#whole || tail < SHORT_TAIL || fresh > tail / 4);
  }

  async #catchUp() {
    this.#busy = true;
    while (this.#due) {
      try {
        await this.#renderNext();
        if (!this.#whole) await sleep(PAUSE_MS);
      } catch {
        if (this.#whole) break; // the text stays readable, plain
        await sleep(PAUSE_AFTER_FAILURE_MS);
      }
    }
    this.#busy = false;
  }

  async #renderNext() {
    const start = this.#settled;
    let piece = this.#text.slice(start, start + WINDOW);
    const overflows = start + WINDOW < this.#text.length;
    if (overflows) piece = upToLastBreak(piece);
    const { settled, tail, consumed } = await render(piece);

    this.#plain.remove();
    const [done, open] = [nodes(settled), nodes(tail)];
    this.#tail = patch(this.#root, this.#tail, [...done, ...open]).slice(done.length);
    this.#rendered = start + piece.length;
    this.#settled = start + consumed;
    if (overflows && !consumed) {
      // One block is longer than a request, and has to be cut.
      this.#settled = this.#rendered;
      this.#tail = [];
    }

    // Rendering drops trailing white space, which must still separate the next words.
    const rest = this.#text.slice(start + piece.trimEnd().length);
    this.#plain.textContent = this.#whole && !rest.trim() ? "" : rest;
    let last = this.#root;
    while (last.lastElementChild?.matches(HOLDS_TEXT)) last = last.lastElementChild;
    last.append(this.#plain);
  }
}

/**
 * Patches `old`, the last children of `parent`, to match `fresh`, and returns the resulting nodes.
 * Nodes are reused where possible, so that a click, a selection or a scroll survives the update.
 */
function patch(parent, old, fresh) {
  for (const node of old.slice(fresh.length)) node.remove();
  return fresh.map((node, index) => {
    const kept = old[index];
    if (!kept) return parent.appendChild(node);
    if (kept.nodeType === Node.TEXT_NODE && node.data?.startsWith(kept.data)) {
      kept.appendData(node.data.slice(kept.length));
    } else if (kept.cloneNode().isEqualNode(node.cloneNode())) {
      const stays = kept.nodeName === "BUTTON" || kept.isEqualNode(node); // a button may say "Copied"
      if (!stays) patch(kept, [...kept.childNodes], [...node.childNodes]);
    } else {
      kept.replaceWith(node);
      return node;
    }
    return kept;
  });
}

function upToLastBreak(text) {
  const end = text.lastIndexOf("\n") + 1 || text.lastIndexOf(" ") + 1;
  return end ? text.slice(0, end) : text.replace(/[\ud800-\udbff]$/, "");
}

function nodes(html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  const { content } = template;
  for (const figure of content.querySelectorAll("figure")) {
    const button = fromTemplate("copy-code");
    copyOnClick(button, () => $("code", button.closest("figure")).textContent);
    $("figcaption", figure).append(button);
  }
  // The page's own headings are levels 1 and 2.
  for (const heading of content.querySelectorAll("h1, h2, h3, h4")) {
    heading.setAttribute("aria-level", Number(heading.tagName[1]) + 2);
  }
  return [...content.childNodes];
}
