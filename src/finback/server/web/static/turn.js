// One prompt and its reply, on the page.

import { $, copyOnClick, fromTemplate } from "./dom.js";
import { hurry } from "./generate.js";
import { MarkdownView } from "./markdown.js";

const OUTCOMES = {
  length: "The reply reached its token limit or the end of the model's context, or kept repeating itself.",
  stopped: "Stopped.",
  unfinished: "Unfinished: the connection was lost, or another tab is still writing this.",
};

const CUTS = {
  budget: "until its budget was spent",
  time: "until its time was up",
  user: "until you asked for the answer",
  loop: "until it began to repeat itself",
  context: "until the context was nearly full",
};

/** Why a reply ended, if not in the ordinary way. */
export const outcome = (reply) => reply.error ?? OUTCOMES[reply.finish] ?? "";

export class TurnView {
  element = fromTemplate("turn");
  #reply = null;
  #thought;
  #answer;
  #thinking = false;
  #panelChosen = false;

  constructor(turn, { onRetry, onChoose }) {
    this.turn = turn;
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".retry").onclick = onRetry;
    this.#part(".hurry").onclick = () => hurry(this.#reply);
    this.#part(".previous").onclick = () => onChoose(this.#neighbour(-1));
    this.#part(".next").onclick = () => onChoose(this.#neighbour(1));
    this.#part("summary").onclick = () => (this.#panelChosen = true);
    this.#part(".thinking").ontoggle = () => this.#showThought();
    copyOnClick(this.#part(".copy"), () => this.#reply.content);
  }

  update({ last, running }) {
    const { replies, shown } = this.turn;
    const reply = replies[shown];
    if (reply !== this.#reply) this.#start(reply);

    const panel = this.#part(".thinking");
    this.#thinking = running && !reply.content;
    panel.hidden = !reply.reasoning.trim();
    panel.classList.toggle("active", this.#thinking);
    // Open until there is an answer to read, unless the reader has chosen.
    if (!this.#panelChosen) panel.open = !reply.content;
    this.#set("summary span", thinkingLabel(reply, this.#thinking));
    this.#part(".hurry").hidden = !this.#thinking || panel.hidden;
    this.#showThought();
    this.#answer.update(reply.content, !running);

    this.element.setAttribute("aria-busy", running);
    this.#part(".waiting").hidden = !(this.#thinking && panel.hidden);
    this.#set(".outcome", running ? "" : outcome(reply));
    this.#part(".outcome").classList.toggle("failed", reply.finish === "error");
    this.#part("footer").hidden = running;
    this.#part(".copy").hidden = !reply.content;
    this.#part(".retry").hidden = !last;
    this.#part(".pager").hidden = replies.length < 2;
    this.#set(".pager span", `${shown + 1} / ${replies.length}`);
    this.#set(".figures", figures(reply));
  }

  #start(reply) {
    this.#reply = reply;
    this.#panelChosen = false;
    // New elements, which a render still under way for the old reply cannot reach.
    [this.#thought, this.#answer] = [".thought", ".answer"].map((selector) => {
      const fresh = this.#part(selector).cloneNode(false);
      this.#part(selector).replaceWith(fresh);
      return new MarkdownView(fresh);
    });
  }

  /** A thought that nobody opens is never rendered. */
  #showThought() {
    if (this.#part(".thinking").open) this.#thought.update(this.#reply.reasoning, !this.#thinking);
  }

  #neighbour(step) {
    const { replies, shown } = this.turn;
    return (shown + step + replies.length) % replies.length;
  }

  #part(selector) {
    return $(selector, this.element);
  }

  #set(selector, text) {
    const part = this.#part(selector);
    if (part.textContent !== text) part.textContent = text;
  }
}

function thinkingLabel({ thinking_seconds, thinking_ended }, active) {
  if (thinking_seconds === null) return "Thinking";
  const seconds = Math.round(thinking_seconds);
  const time = seconds < 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  if (active) return `Thinking… ${time}`;
  const label = `Thought for ${thinking_seconds < 1 ? "under a second" : time}`;
  return CUTS[thinking_ended] ? `${label}, ${CUTS[thinking_ended]}` : label;
}

function figures({ tokens, tokens_per_second }) {
  if (tokens === null) return "";
  const count = `${tokens.toLocaleString("en")} ${tokens === 1 ? "token" : "tokens"}`;
  return tokens_per_second === null ? count : `${count} · ${tokens_per_second.toFixed(1)} tokens/s`;
}
