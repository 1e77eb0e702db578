// The message box, with its attach, send and stop buttons. Each chat has its own unsent text.

import { $, fromTemplate } from "./dom.js";
import { pickOnClick, readText } from "./files.js";
import { notify, withdraw } from "./notices.js";

const box = $("#prompt");
const touch = matchMedia("(pointer: coarse)");

/** Submits on Enter, except on a phone (no Shift+Enter) or while an IME is picking a word. */
export function submitOnEnter(area) {
  area.onkeydown = (event) => {
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing || touch.matches) return;
    event.preventDefault();
    area.form.requestSubmit();
  };
}

export class Composer {
  #drafts;
  #id = null;
  #files = [];
  #running = false;

  constructor(drafts, { onSend, onStop, onHurry }) {
    this.#drafts = drafts;
    $("#composer").onsubmit = (event) => {
      event.preventDefault();
      const message = { text: box.value, files: this.#files };
      if (this.#running || !(message.text.trim() || message.files.length)) return;
      this.#fill({ text: "", files: [] });
      this.#keep();
      onSend(message);
    };
    box.oninput = () => this.#keep();
    submitOnEnter(box);
    $("#stop").onclick = onStop;
    $("#hurry").onclick = onHurry;
    addEventListener("keydown", ({ key, isComposing }) => {
      if (key === "Escape" && !isComposing && !$("dialog[open]")) onStop();
    });
    for (const example of $("#examples").children) {
      example.onclick = () => onSend({ text: example.textContent, files: [] });
    }
    pickOnClick($("#attach"), (files) => this.#attach(files));
    for (const type of ["dragover", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        if (type === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  show(id, { running, thinking }) {
    if (id !== this.#id) this.#fill(this.#drafts.get((this.#id = id)));
    const focused = document.activeElement;
    this.#running = running;
    $("#send").hidden = running;
    $("#stop").hidden = !running;
    $("#hurry").hidden = !thinking;
    if (focused?.hidden) this.focus();
  }

  /** Focuses the box, except on a phone, whose keyboard would cover the reply. */
  focus() {
    if (!touch.matches) box.focus();
  }

  async #attach(files) {
    withdraw("attach");
    const read = async (file) => ({ name: file.name, text: await readText(file, "attachment") });
    const results = await Promise.allSettled(files.map(read));
    this.#fill({ files: [...this.#files, ...results.flatMap(({ value }) => value ?? [])] });
    this.#keep();
    const errors = results.flatMap(({ reason }) => reason?.message ?? []);
    if (errors.length) notify("attach", errors.join(" "));
    this.focus();
  }

  #fill({ text = box.value, files }) {
    box.value = text;
    this.#files = files;
    $("#attached").replaceChildren(...files.map((file) => this.#chip(file)));
    fit();
  }

  #chip(file) {
    const chip = fromTemplate("attachment");
    $("span", chip).textContent = file.name;
    $("button", chip).setAttribute("aria-label", `Remove ${file.name}`);
    $("button", chip).onclick = () => {
      this.#fill({ files: this.#files.filter((other) => other !== file) });
      this.#keep();
    };
    return chip;
  }

  #keep() {
    this.#drafts.set(this.#id, { text: box.value, files: this.#files });
    fit();
  }
}

function fit() {
  box.style.height = "auto";
  box.style.height = `${box.scrollHeight}px`;
}
